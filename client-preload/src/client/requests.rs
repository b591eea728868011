//! Calls of one request and one reply.

use mayfly_protocol::message::{At, Reply, Request};
use mayfly_protocol::{Attr, Errno, Ino};

use super::session::Client;
use super::target::{Stop, Target};
use crate::process::settings;
use crate::sys::kernel::Result;
use crate::sys::text::Text;

/// Makes one call that has no bytes beside it.
pub(crate) fn ask(request: Request) -> Result<Reply> {
    Client::begin()?.ask(request)
}

/// Makes one call on a path.
pub(crate) fn ask_at(target: Target, request: impl FnOnce(At) -> Request) -> Result<Reply, Stop> {
    let client = Client::begin()?;
    let mut exchange = client.exchange()?;
    let at = exchange.at(target)?;
    exchange.ask(request(at))
}

pub(crate) fn attr_in(reply: Reply) -> Result<Attr> {
    match reply {
        Reply::Attr(attr) => Ok(attr),
        _ => Err(Errno::EIO),
    }
}

pub(crate) fn offset_in(reply: Reply) -> Result<u64> {
    match reply {
        Reply::Offset(offset) => Ok(offset),
        _ => Err(Errno::EIO),
    }
}

/// An inode's absolute path in the mount.
pub(crate) fn path_of(ino: Ino) -> Result<Text> {
    let mut path = Text::of(&[settings::get().mount.to_bytes()])?;
    if ino != Ino::ROOT {
        path.push(b"/")?;
        path.push(Client::begin()?.exchange()?.ask_bytes(Request::PathOf { ino })?)?;
    }
    Ok(path)
}
