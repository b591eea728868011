//! Listings, and the working directory.

use mayfly_patcher::Call;
use mayfly_protocol::message::{Reply, Request};
use mayfly_protocol::session::SLOT_DATA_BYTES;
use mayfly_protocol::{Errno, Kind};

use crate::client::{self, Client, Stop, Target};
use crate::descriptors::{self, Descriptor, fact};
use crate::kernel::{self, Result};
use crate::location::Location;
use crate::route::{self, Operand, Outcome};
use crate::scratch::Text;
use crate::{cursors, dirent, memory, working_directory};

/// `lseek` on a directory, as `seekdir` and `rewinddir` make it.
pub(crate) fn seek(folder: Descriptor, offset: i64, whence: i32) -> Result<usize> {
    let origin = match whence {
        libc::SEEK_SET => 0,
        libc::SEEK_CUR => cursors::get(folder.fd)?,
        _ => return Err(Errno::EINVAL),
    };
    let cursor = origin.checked_add_signed(offset).filter(|&cursor| cursor <= i64::MAX as u64);
    let cursor = cursor.ok_or(Errno::EINVAL)?;
    cursors::set(folder.fd, cursor).map(|()| cursor as usize)
}

/// `getdents`.
pub(crate) fn list(call: &Call) -> Outcome {
    route::on_mended_descriptor(call, fact::DIRECTORY, |folder| {
        let capacity = (call.args[2] as u32).min(SLOT_DATA_BYTES as u32);
        let cursor = cursors::get(folder.fd)?;
        let client = Client::begin()?;
        let mut exchange = client.exchange()?;
        let request = Request::List { directory: folder.ino, cursor, capacity };
        let Reply::Listed { records, cursor } = exchange.ask(request)? else {
            return Err(Errno::EIO);
        };
        if records.length > capacity {
            return Err(Errno::EINVAL);
        }
        let into = memory::bytes_mut(call.args[1], records.length as usize)?;
        into.copy_from_slice(exchange.bytes(records)?);
        if call.number == libc::SYS_getdents {
            dirent::make_old(into);
        }
        cursors::set(folder.fd, cursor)?;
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
        Some(folder) => Outcome::Served(enter(Target::inode(folder.ino)).map_err(Errno::from)),
        None => leave(call),
    }
}

pub(crate) fn current(call: &Call) -> Outcome {
    let Some(ino) = working_directory::get() else { return Outcome::Pass };
    let gone = |error| if error == Errno::ESTALE { Errno::ENOENT } else { error };
    Outcome::Served(client::path_of(ino).map_err(gone).and_then(|path| {
        let path = path.c_str().to_bytes_with_nul();
        if path.len() > call.args[1] {
            return Err(Errno::ERANGE);
        }
        memory::bytes_mut(call.args[0], path.len())?.copy_from_slice(path);
        Ok(path.len())
    }))
}
