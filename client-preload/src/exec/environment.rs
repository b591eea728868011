//! Keeps the shim in the environment of the programs that this one starts.
//!
//! `env -i` and its like would otherwise give a child the mount's descriptors and paths without
//! the means to use them. A child whose environment names another node directory, or an empty one,
//! is meant to leave this instance and is left alone.

use mayfly_protocol::Errno;
use mayfly_protocol::layout::{IN_PLACE_VARIABLE, MOUNT_VARIABLE, NODE_DIR_VARIABLE};

use super::auditor::{self, AUDIT_VARIABLE, TUNABLE, TUNABLES_VARIABLE};
use super::program::Service;
use crate::client::attach;
use crate::paths::in_place;
use crate::process::fork::{self, PROCESS};
use crate::process::settings::{self, LOCKER_VARIABLE, PRELOAD_VARIABLE, libraries, value_of};
use crate::sys::kernel::{self, Result};
use crate::sys::memory;
use crate::sys::text::Text;

/// The longest entry that Linux passes on.
const ENTRY_BYTES_MAX: usize = 128 << 10;
const ADDED_MAX: usize = 7;

/// A list of strings as exec takes it. A null pointer ends it, or stands for an empty list.
#[derive(Clone, Copy)]
pub(crate) struct Strings(pub(crate) usize);

impl Strings {
    /// The addresses of the strings.
    pub(crate) fn iter(self) -> impl Iterator<Item = Result<usize>> {
        let mut next = Some(self.0).filter(|&list| list != 0);
        core::iter::from_fn(move || {
            let place = next?;
            let entry = memory::load::<usize>(place);
            next = entry.is_ok().then_some(place + size_of::<usize>());
            Some(entry).filter(|entry| *entry != Ok(0))
        })
    }

    fn value(self, name: &str) -> Option<&'static [u8]> {
        self.iter().map_while(Result::ok).find_map(|entry| value_at(entry, name))
    }
}

fn value_at(entry: usize, name: &str) -> Option<&'static [u8]> {
    memory::load::<u8>(entry).ok().filter(|first| name.as_bytes().first() == Some(first))?;
    value_of(memory::string(entry, ENTRY_BYTES_MAX).ok()?.to_bytes(), name)
}

/// The environment of a child.
pub(crate) struct Environment {
    given: Strings,
    /// Entries that take the place of any with the same name.
    added: [Option<(&'static str, Text)>; ADDED_MAX],
    /// The child will not be a client of this node's daemon.
    pub(crate) leaves_node: bool,
    pub(crate) leaves_mount: bool,
    /// It is to see the real folders beneath this process's views.
    pub(crate) leaves_views: bool,
}

impl Environment {
    pub(crate) fn for_child(given: Strings, service: Option<&Service>) -> Result<Environment> {
        let own = settings::get();
        let (node, mount) = (given.value(NODE_DIR_VARIABLE), given.value(MOUNT_VARIABLE));
        let leaves_node = node.is_some_and(|node| node != own.node_dir);
        let leaves_mount = node == Some(b"") || leaves_node && mount != Some(own.mount.to_bytes());
        let views = given.value(IN_PLACE_VARIABLE);
        let leaves_views = views.map_or(leaves_node, |views| views != own.in_place);
        let added = [const { None }; ADDED_MAX];
        let mut child = Environment { given, added, leaves_node, leaves_mount, leaves_views };
        let audited = service.filter(|service| !leaves_node && child.needs_auditor(service));
        let auditor = audited.map(|service| auditor::for_loader(&service.loader)).transpose()?;
        child.list_library(AUDIT_VARIABLE, auditor::is_shim, auditor.as_deref())?;
        let tunables = given.value(TUNABLES_VARIABLE).unwrap_or_default();
        if auditor.is_some() && !tunables.starts_with(TUNABLE) {
            // The user's own setting comes later, and wins.
            let separator = &b":"[..tunables.len().min(1)];
            child.add(TUNABLES_VARIABLE, &Text::of(&[TUNABLE, separator, tunables])?)?;
        }
        if leaves_node {
            return Ok(child);
        }
        child.list_library(PRELOAD_VARIABLE, |library| library == own.shim, Some(own.shim))?;
        if node.is_none() {
            child.add(NODE_DIR_VARIABLE, own.node_dir)?;
        }
        if mount.is_none() {
            child.add(MOUNT_VARIABLE, own.mount.to_bytes())?;
        }
        if views.is_none() && in_place::has_views() {
            child.add(IN_PLACE_VARIABLE, own.in_place)?;
        }
        if PROCESS.locked_files.may_hold_any() && !fork::is_vfork_child() {
            let id = Text::numbered(b"", kernel::query(libc::SYS_getpid).into())?;
            child.add(LOCKER_VARIABLE, &id)?;
        }
        Ok(child)
    }

    fn needs_auditor(&self, service: &Service) -> bool {
        let value = |name| self.given.value(name).unwrap_or_default();
        let looks_inside = service.links_into_mount
            || auditor::lists_mount(value("LD_LIBRARY_PATH"), false)
            || auditor::names_mount(value(PRELOAD_VARIABLE), false);
        // FUSE does not show a view at its real path.
        looks_inside && (in_place::has_views() || !attach::has_fuse())
    }

    fn add(&mut self, name: &'static str, value: &[u8]) -> Result<()> {
        let place = self.added.iter_mut().find(|place| place.is_none()).ok_or(Errno::E2BIG)?;
        *place = Some((name, Text::of(&[name.as_bytes(), b"=", value])?));
        Ok(())
    }

    /// Makes `wanted` the only entry of a list of libraries that `is_shim`.
    fn list_library(
        &mut self,
        name: &'static str,
        is_shim: impl Fn(&[u8]) -> bool,
        wanted: Option<&[u8]>,
    ) -> Result<()> {
        let list = self.given.value(name).unwrap_or_default();
        if libraries(list).find(|library| is_shim(library)) == wanted {
            return Ok(());
        }
        let mut value = Text::of(&[])?;
        // The shim goes last, since a sanitizer insists on being the first.
        let others = libraries(list).filter(|library| !is_shim(library));
        for library in others.chain(wanted) {
            value.push(if value.is_empty() { b"" } else { b":" })?;
            value.push(library)?;
        }
        self.add(name, &value)
    }

    pub(crate) fn added(&self) -> impl Iterator<Item = &[u8]> {
        self.added.iter().flatten().map(|(_, entry)| &**entry)
    }

    /// The addresses of the given entries that stay.
    pub(super) fn kept(&self) -> impl Iterator<Item = Result<usize>> {
        self.given.iter().filter(|entry| {
            let replaces =
                |(name, _): &(&str, Text)| entry.is_ok_and(|at| value_at(at, name).is_some());
            !self.added.iter().flatten().any(replaces)
        })
    }
}
