//! Listings, and the working directory.

use mayfly_patcher::Call;
use mayfly_protocol::message::{Reply, Request};
use mayfly_protocol::session::SLOT_DATA_BYTES;
use mayfly_protocol::{Errno, Kind};

use crate::client::{self, Client, Stop, Target};
use crate::files::cursors;
use crate::files::descriptors::{self, Descriptor, fact};
use crate::paths::location::Location;
use crate::paths::operand::Operand;
use crate::paths::route::{self, Outcome};
use crate::paths::{in_place, working_directory};
use crate::sys::kernel::{self, Result};
use crate::sys::memory;
use crate::sys::text::Text;

/// `lseek` on a directory, as `seekdir` and `rewinddir` make it.
pub(crate) fn seek(dir: Descriptor, offset: i64, whence: i32) -> Result<usize> {
    let origin = match whence {
        libc::SEEK_SET => 0,
        libc::SEEK_CUR => cursors::get(dir.fd)?,
        _ => return Err(Errno::EINVAL),
    };
    let cursor = origin.checked_add_signed(offset).filter(|&cursor| cursor <= i64::MAX as u64);
    let cursor = cursor.ok_or(Errno::EINVAL)?;
    cursors::set(dir.fd, cursor).map(|()| cursor as usize)
}

/// `getdents64`. `convert` may rewrite the records before the program sees them.
pub(crate) fn list(call: &Call, convert: fn(&mut [u8])) -> Outcome {
    route::on_checked_descriptor(call, fact::DIRECTORY, |dir| {
        let capacity = (call.args[2] as u32).min(SLOT_DATA_BYTES as u32);
        let cursor = cursors::get(dir.fd)?;
        let client = Client::begin()?;
        let mut exchange = client.exchange()?;
        let request = Request::List { directory: dir.ino, cursor, capacity };
        let Reply::Listed { records, cursor } = exchange.ask(request)? else {
            return Err(Errno::EIO);
        };
        if records.length > capacity {
            return Err(Errno::EINVAL);
        }
        let into = memory::bytes_mut(call.args[1], records.length as usize)?;
        into.copy_from_slice(exchange.bytes(records)?);
        convert(into);
        cursors::set(dir.fd, cursor)?;
        Ok(into.len())
    })
}

fn enter(target: Target) -> Result<usize, Stop> {
    // Through the dot, a file gives `ENOTDIR` before its mode is looked at.
    let path = Text::of(&[target.path, if target.path.is_empty() { b"." } else { b"/." }])?;
    let request = |at| Request::Access { at, follow: true, mask: libc::X_OK as u32 };
    let attr = client::attr_in(client::ask_at(Target { path: &path, ..target }, request)?)?;
    if attr.kind() != Kind::Directory {
        return Err(Errno::ENOTDIR.into());
    }
    working_directory::enter(attr.ino)?;
    Ok(0)
}

fn leave(call: &Call) -> Outcome {
    Outcome::Native(kernel::run(call).inspect(|_| working_directory::forget()))
}

pub(crate) fn change_to(call: &Call, operand: Operand) -> Outcome {
    let outside =
        |call: &Call, location: &mut Location| (!location.follow_links()).then(|| leave(call));
    route::route(call, operand, outside, enter)
}

pub(crate) fn change_to_descriptor(call: &Call) -> Outcome {
    match descriptors::get(call.args[0] as i32) {
        Some(dir) => Outcome::Served(enter(Target::inode(dir.ino)).map_err(Errno::from)),
        None => leave(call),
    }
}

pub(crate) fn current(call: &Call) -> Outcome {
    let Some(ino) = working_directory::get() else { return Outcome::Pass };
    let gone = |error| if error == Errno::ESTALE { Errno::ENOENT } else { error };
    Outcome::Served(in_place::path_of(ino).map_err(gone).and_then(|path| {
        let path = path.c_str().to_bytes_with_nul();
        if path.len() > call.args[1] {
            return Err(Errno::ERANGE);
        }
        memory::bytes_mut(call.args[0], path.len())?.copy_from_slice(path);
        Ok(path.len())
    }))
}
