//! `link` and `rename`, whose two paths must be on one side of the mount.

use mayfly_patcher::Call;
use mayfly_protocol::Errno;
use mayfly_protocol::message::{At, Request};

use crate::client::{self, Client, Stop, Target};
use crate::paths::location::Location;
use crate::paths::mount_point;
use crate::paths::operand::Operand;
use crate::paths::route::{self, Outcome};
use crate::paths::screening;
use crate::sys::kernel::{self, Result};
use crate::sys::memory;
use crate::sys::text::{Text, split_path};

pub(crate) fn link(call: &Call, from: Operand, to: Operand, flags: i32) -> Outcome {
    if flags & !(libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0 {
        return Outcome::Pass;
    }
    let follow = from.follows();
    let request = |from, to| Request::Link { from, follow, to };
    serve(call, [from, to.entry()], request, |from, to| {
        find(from, from.rest(), follow)?;
        check_new(to).map_err(of_second)
    })
}

pub(crate) fn rename(call: &Call, from: Operand, to: Operand, flags: u32) -> Outcome {
    // The real directory at the mount's path is empty, so a rename within it can only fail.
    if !mount_point::kernel_finds_way() && are_neighbours_outside(call, from, to) {
        let result = kernel::run(call);
        if !route::is_unseen(result) {
            return Outcome::Native(result);
        }
    }
    let request = |from, to| Request::Rename { from, to, flags };
    serve(call, [from.entry(), to.entry()], request, |from, to| {
        find_dir(from)?;
        find_dir(to).map_err(of_second)?;
        // On `EXDEV`, `mv` would copy the whole mount and then empty it.
        match from.rest().is_empty() || to.rest().is_empty() {
            true => Err(Errno::EBUSY.into()),
            false => Ok(()),
        }
    })
}

/// Whether two paths start outside and differ only in a last name that is not the mount's.
fn are_neighbours_outside(call: &Call, from: Operand, to: Operand) -> bool {
    let dir_of = |operand: Operand| {
        let path = memory::path(operand.starting_outside(call)?).ok()?.to_bytes();
        let dir = &path[..path.len() - split_path(path).1.len()];
        (!screening::may_name_mount_point(path)).then_some((operand.directory(), dir))
    };
    dir_of(from).is_some_and(|dir| Some(dir) == dir_of(to))
}

/// If the paths seem to be on two sides, `walk_both` goes as far along each as Linux does before it
/// gives `EXDEV`. The one inside may yet turn out to leave the mount.
fn serve(
    call: &Call,
    [first, second]: [Operand; 2],
    request: impl Fn(At, At) -> Request,
    walk_both: impl Fn(&Location, &Location) -> Result<(), Stop>,
) -> Outcome {
    if first.is_for_kernel(call) && second.is_for_kernel(call) {
        return Outcome::Pass;
    }
    let (mut from, mut to) = match (first.locate(call), second.locate(call)) {
        (Some(from), Some(to)) => (from, to),
        // The kernel would miss the first path before it looked at the second.
        (Some(from), None) if from.target().is_some() => {
            let unreadable = second.address(call).and_then(|address| memory::path(address).err());
            return unreadable.map_or(Outcome::Pass, |error| Outcome::Served(Err(error)));
        }
        _ => return Outcome::Pass,
    };
    let ask = |from: Target, to: Target| {
        let client = Client::begin()?;
        let mut exchange = client.exchange()?;
        let (from, to) = (exchange.at(from)?, exchange.at(to)?);
        exchange.ask(request(from, to)).map(|_| 0)
    };
    let result = loop {
        if from.follow_links() != to.follow_links() {
            from.take_from_fuse();
            to.take_from_fuse();
        }
        let result = match (from.target(), to.target()) {
            (Some(from), Some(to)) => ask(from, to),
            (None, None) => {
                let call = second.redirect(&first.redirect(call, &from), &to);
                return route::leave_to_kernel(&call, from.is_rewritten() || to.is_rewritten());
            }
            _ => walk_both(&from, &to).and(Err(Errno::EXDEV.into())),
        };
        let escape = match result {
            Ok(value) => break Ok(value),
            Err(Stop::Failed(error)) => Err(error),
            Err(Stop::Escaped { path, second: false }) => from.escape(path),
            Err(Stop::Escaped { path, second: true }) => to.escape(path),
        };
        if let Err(error) = escape {
            break Err(error);
        }
    };
    Outcome::Served(result)
}

fn of_second(stop: Stop) -> Stop {
    match stop {
        Stop::Escaped { path, .. } => Stop::Escaped { path, second: true },
        failed => failed,
    }
}

/// Looks up `path` in place of the location's own.
fn find(location: &Location, path: &[u8], follow: bool) -> Result<(), Stop> {
    match location.target() {
        Some(target) => client::attr_at(Target { path, ..target }, follow).map(drop),
        None => {
            kernel::describe(location.directory, Text::of(&[path])?.c_str(), follow)?;
            Ok(())
        }
    }
}

/// Walks up to the last name, which not even a slash has it follow.
fn find_dir(entry: &Location) -> Result<(), Stop> {
    let (dir, name) = entry.rest().split_at(entry.last_name().start);
    match find(entry, &Text::of(&[dir, b"."])?, false) {
        Err(Stop::Escaped { mut path, second }) => {
            path.truncate(path.len() - b".".len());
            path.push(name)?;
            Err(Stop::Escaped { path, second })
        }
        found => found,
    }
}

/// Fails unless a file could be made under this name.
fn check_new(entry: &Location) -> Result<(), Stop> {
    find_dir(entry)?;
    let (path, slashes) = entry.rest().split_at(entry.last_name().end);
    match find(entry, path, false) {
        Err(Stop::Failed(Errno::ENOENT)) if slashes.is_empty() => Ok(()),
        // Only the `..` of the top leaves the mount from here.
        Ok(()) | Err(Stop::Escaped { .. }) => Err(Errno::EEXIST.into()),
        failed => failed,
    }
}
