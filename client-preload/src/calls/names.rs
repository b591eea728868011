//! The calls that make, read and remove names.

use libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFMT, S_IFREG, S_IFSOCK};
use mayfly_patcher::Call;
use mayfly_protocol::message::Request;
use mayfly_protocol::{Attr, Errno};

use crate::client::{self, Client, Stop, Target};
use crate::files::placeholder;
use crate::paths::in_place;
use crate::paths::location::Location;
use crate::paths::operand::Operand;
use crate::paths::route::{self, Outcome};
use crate::process::umask;
use crate::sys::kernel::{self, Result};
use crate::sys::memory;
use crate::sys::text::Text;

pub(super) fn make_inside(target: Target, mode: u32, device: u32) -> Result<Attr, Stop> {
    let mode = mode & !umask::get();
    Ok(client::attr_in(client::ask_at(target, |at| Request::Make { at, mode, device })?)?)
}

pub(crate) fn make(call: &Call, operand: Operand, mode: u32, device: u32) -> Outcome {
    route::to_new(call, operand, |at| make_inside(at, mode, device).map(|_| 0))
}

pub(crate) fn make_node(call: &Call, operand: Operand, mode: u32, device: u32) -> Outcome {
    let mode = mode & (S_IFMT | 0o7777);
    match mode & S_IFMT {
        0 | S_IFREG => make(call, operand, mode | S_IFREG, 0),
        S_IFIFO | S_IFSOCK => make(call, operand, mode, 0),
        S_IFCHR | S_IFBLK => make(call, operand, mode, device),
        S_IFDIR => Outcome::Native(Err(Errno::EPERM)),
        _ => Outcome::Native(Err(Errno::EINVAL)),
    }
}

pub(crate) fn symlink(call: &Call, operand: Operand) -> Outcome {
    route::to_new(call, operand, |name| {
        let text = memory::path(call.args[0])?.to_bytes();
        if text.is_empty() {
            return Err(Errno::ENOENT.into());
        }
        let client = Client::begin()?;
        let mut exchange = client.exchange()?;
        let (at, target) = (exchange.at(name)?, exchange.put(text)?);
        exchange.ask(Request::Symlink { at, target }).map(|_| 0)
    })
}

pub(crate) fn read_link(call: &Call, operand: Operand, into: usize, space: usize) -> Outcome {
    let Ok(space @ 1..) = usize::try_from(space as i32) else { return Outcome::Pass };
    let store = |text: &[u8]| {
        let text = &text[..text.len().min(space)];
        memory::bytes_mut(into, text.len())?.copy_from_slice(text);
        Ok(text.len())
    };
    let outside = |call: &Call, location: &mut Location| match kernel::run(call) {
        Err(Errno::ENOENT) if location.follow_hidden_links() => None,
        Ok(length) => Some(match path_behind(location, into, length, space) {
            Some(path) => Outcome::Served(path.and_then(|path| store(&path))),
            None => Outcome::Native(Ok(length)),
        }),
        result => Some(Outcome::Native(result)),
    };
    route::route(call, operand.no_follow(), outside, |target| {
        let client = Client::begin()?;
        let mut exchange = client.exchange()?;
        let at = exchange.at(target)?;
        Ok(store(exchange.ask_bytes(Request::ReadLink { at })?)?)
    })
}

/// What a link in `/proc` should show, if the kernel has shown a placeholder in `length` bytes.
fn path_behind(link: &Location, shown: usize, length: usize, space: usize) -> Option<Result<Text>> {
    let read = |space: &mut [u8]| kernel::read_link_at(link.directory, link.path(), space);
    let whole;
    let target = match length < space {
        true => memory::bytes(shown, length).ok()?,
        false => {
            whole = Text::filled(read).ok()?;
            &whole
        }
    };
    // The kernel has reached a view through FUSE, as it does to run a program.
    if let Some(real) =
        in_place::real_path(target).filter(|_| link.path().to_bytes().starts_with(b"/proc/"))
    {
        return Some(Text::of(&[real]));
    }
    let (_, ino) = placeholder::identify(target)?;
    Some(match in_place::path_of(ino) {
        Err(Errno::ENOENT | Errno::ESTALE) => {
            client::path_of(mayfly_protocol::Ino::ROOT).and_then(|mut path| {
                // As the kernel shows a file that never had a name.
                path.push(b"/#")?;
                path.push_number(ino.0, 10, 1)?;
                path.push(b" (deleted)").map(|()| path)
            })
        }
        result => result,
    })
}

#[inline(always)]
pub(crate) fn remove(call: &Call, operand: Operand, flags: i32) -> Outcome {
    let inside = move |target: Target| {
        client::ask_at(target, |at| Request::Remove { at, directory: flags != 0 }).map(|_| 0)
    };
    let operand = operand.entry();
    match flags {
        0 => route::try_at_once(call, operand, route::is_unseen, |tried| {
            route::try_with_care(call, operand, tried, route::is_unseen, inside)
        }),
        libc::AT_REMOVEDIR => route::try_first(call, operand, inside),
        _ => Outcome::Pass,
    }
}

/// Fails a call that cannot be honoured, if its file is in the mount.
pub(crate) fn refuse(call: &Call, operand: Operand, errno: i32) -> Outcome {
    route::look_first(call, operand, |target| {
        client::attr_at(target, operand.follows())?;
        Err(Errno(errno).into())
    })
}
