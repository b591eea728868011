//! Unix sockets that have their name in the mount, and descriptors that are sent over any socket.
//!
//! The name is the daemon's and every node sees it. The socket is bound to a placeholder, so it can
//! be reached from its own node only.

use mayfly_patcher::Call;
use mayfly_protocol::layout::Placeholder;
use mayfly_protocol::message::Request;
use mayfly_protocol::{Errno, Ino};

use super::names;
use crate::client::{self, Stop, Target};
use crate::files::{descriptors, pins, placeholder};
use crate::paths::in_place;
use crate::paths::location::Location;
use crate::paths::operand::Operand;
use crate::paths::route::{self, Outcome};
use crate::sys::kernel::{self, Result};
use crate::sys::memory;
use crate::sys::text::Text;
use crate::sys::unix_address::{FAMILY, THROUGH_DESCRIPTOR, UnixAddress};

const ADDRESS_BYTES_MAX: usize = size_of::<libc::sockaddr_un>();

/// The path in a socket's address, if it has one.
fn path_in(address: &[u8]) -> Option<&[u8]> {
    let path = address.strip_prefix(&FAMILY)?.split(|&byte| byte == 0).next()?;
    (!path.is_empty() && address.len() <= ADDRESS_BYTES_MAX).then_some(path)
}

/// Serves a call on the address of `length` bytes at `start`. `run` makes it with another address.
fn route_address(
    call: &Call,
    (start, length): (usize, usize),
    follow: bool,
    run: impl Fn(&UnixAddress) -> Result<usize>,
    inside: impl FnMut(Target) -> Result<usize, Stop>,
) -> Outcome {
    let address = memory::bytes(start, length as u32 as usize).ok();
    let Some(Ok(path)) = address.and_then(path_in).map(|path| Text::of(&[path])) else {
        return Outcome::Pass;
    };
    let outside = |_: &Call, location: &mut Location| {
        (!location.follow_links()).then(|| match location.is_rewritten() {
            true => {
                Outcome::Native(UnixAddress::of(location.path().to_bytes()).and_then(|to| run(&to)))
            }
            false => Outcome::Pass,
        })
    };
    let on_path = Call { args: [path.as_ptr() as usize; 6], ..*call };
    let operand = if follow { Operand::path(0) } else { Operand::path(0).entry() };
    route::route(&on_path, operand, outside, inside)
}

fn placeholder_address(ino: Ino) -> Result<UnixAddress> {
    UnixAddress::of(&placeholder::path(Placeholder::Special, ino)?)
}

/// Makes a call with `address` in place of the pointer at `index` and the length after it.
fn run_with(call: &Call, index: usize, address: &UnixAddress) -> Result<usize> {
    let mut call = *call;
    (call.args[index], call.args[index + 1]) = address.parts();
    kernel::run(&call)
}

pub(crate) fn bind(call: &Call) -> Outcome {
    let run = |address: &UnixAddress| run_with(call, 1, address);
    route_address(call, (call.args[1], call.args[2]), false, run, |target| {
        let attr = match names::make_inside(target, libc::S_IFSOCK | 0o777, 0) {
            Err(Stop::Failed(Errno::EEXIST)) => return Err(Errno(libc::EADDRINUSE).into()),
            result => result?,
        };
        let bound = placeholder_address(attr.ino).and_then(|address| run(&address));
        if bound.is_err() {
            client::ask_at(target, |at| Request::Remove { at, directory: false })?;
        }
        Ok(bound?)
    })
}

fn route_to_peer(
    call: &Call,
    address: (usize, usize),
    run: impl Fn(&UnixAddress) -> Result<usize>,
) -> Outcome {
    route_address(call, address, true, &run, |target| {
        let request = |at| Request::Access { at, follow: true, mask: libc::W_OK as u32 };
        let attr = client::attr_in(client::ask_at(target, request)?)?;
        match placeholder_address(attr.ino).and_then(|address| run(&address)) {
            // It is no socket, or was bound on another node.
            Err(Errno::ENOENT) => Err(Errno::ECONNREFUSED.into()),
            result => Ok(result?),
        }
    })
}

/// `connect` and `sendto`, whose address is at `index`.
pub(crate) fn reach(call: &Call, index: usize) -> Outcome {
    let address = (call.args[index], call.args[index + 1]);
    route_to_peer(call, address, |address| run_with(call, index, address))
}

/// Exposes the descriptors in a message, since their receiver may not have the shim.
fn expose_rights(message: &libc::msghdr) -> Result<()> {
    const HEADER_BYTES: usize = size_of::<libc::cmsghdr>();
    // The kernel refuses a message that cannot be read.
    let mut control =
        memory::bytes(message.msg_control as usize, message.msg_controllen).unwrap_or_default();
    while control.len() >= HEADER_BYTES {
        let header: libc::cmsghdr = memory::load(control.as_ptr() as usize)?;
        let Some(data) = control.get(HEADER_BYTES..header.cmsg_len) else { break };
        if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
            let sent = data.as_chunks().0.iter().map(|&fd| i32::from_ne_bytes(fd));
            sent.filter_map(descriptors::get).try_for_each(pins::expose)?;
        }
        let next = header.cmsg_len.next_multiple_of(size_of::<usize>());
        control = control.get(next..).unwrap_or_default();
    }
    Ok(())
}

pub(crate) fn send_message(call: &Call) -> Outcome {
    let Ok(message) = memory::load::<libc::msghdr>(call.args[1]) else { return Outcome::Pass };
    if let Err(error) = expose_rights(&message) {
        return Outcome::Served(Err(error));
    }
    route_to_peer(call, (message.msg_name as usize, message.msg_namelen as usize), |address| {
        let (start, length) = address.parts();
        let message =
            libc::msghdr { msg_name: start as *mut _, msg_namelen: length as u32, ..message };
        let mut call = *call;
        call.args[1] = &raw const message as usize;
        kernel::run(&call)
    })
}

pub(crate) fn send_messages(call: &Call) -> Outcome {
    let count = (call.args[2] as u32).min(libc::UIO_MAXIOV as u32) as usize;
    let exposed = (0..count)
        .map(|index| call.args[1].wrapping_add(index * size_of::<libc::mmsghdr>()))
        .map_while(|address| memory::load::<libc::msghdr>(address).ok())
        .try_for_each(|message| expose_rights(&message));
    exposed.map_or_else(|error| Outcome::Served(Err(error)), |()| Outcome::Pass)
}

/// The path in the mount of the socket whose address the call asks for.
fn path_in_mount(call: &Call) -> Option<Text> {
    let (mut address, mut length) = ([0u8; ADDRESS_BYTES_MAX], ADDRESS_BYTES_MAX as u32);
    let mut call = *call;
    (call.args[1], call.args[2]) = (address.as_mut_ptr() as usize, &raw mut length as usize);
    kernel::run(&call).ok()?;
    let path = path_in(&address)?;
    let (_, ino) = match path.starts_with(THROUGH_DESCRIPTOR) {
        true => placeholder::parse(path),
        false => placeholder::identify(path),
    }?;
    in_place::path_of(ino).ok().filter(|path| FAMILY.len() + path.len() < ADDRESS_BYTES_MAX)
}

/// `getsockname` and `getpeername`.
pub(crate) fn name(call: &Call) -> Outcome {
    let Some(path) = path_in_mount(call) else { return Outcome::Pass };
    let store = || {
        let address = Text::of(&[&FAMILY, &path, b"\0"])?;
        let space = usize::try_from(memory::load::<i32>(call.args[2])?).or(Err(Errno::EINVAL))?;
        let shown = &address[..address.len().min(space)];
        memory::bytes_mut(call.args[1], shown.len())?.copy_from_slice(shown);
        memory::store(call.args[2], address.len() as u32).map(|()| 0)
    };
    Outcome::Served(store())
}
