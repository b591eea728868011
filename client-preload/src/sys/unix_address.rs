//! The address of a Unix socket, for a path of any length.

use mayfly_protocol::Errno;

use super::kernel::{self, Fd, Result};
use super::text::Text;

pub(crate) const FAMILY: [u8; 2] = (libc::AF_UNIX as u16).to_ne_bytes();
/// How an address starts when its path is too long to be written out.
pub(crate) const THROUGH_DESCRIPTOR: &[u8] = b"/proc/self/fd/";

pub(crate) struct UnixAddress {
    bytes: Text,
    _dir: Option<Fd>,
}

impl UnixAddress {
    pub(crate) fn of(path: &[u8]) -> Result<UnixAddress> {
        let mut bytes = Text::of(&[&FAMILY, path])?;
        if bytes.len() < size_of::<libc::sockaddr_un>() {
            return Ok(UnixAddress { bytes, _dir: None });
        }
        let slash = path.iter().rposition(|&byte| byte == b'/').ok_or(Errno::ENAMETOOLONG)?;
        let dir = kernel::open(Text::of(&[&path[..=slash]])?.c_str(), libc::O_PATH)?;
        bytes.truncate(FAMILY.len());
        bytes.push(THROUGH_DESCRIPTOR)?;
        bytes.push_number(dir.0 as u64, 10, 1)?;
        bytes.push(&path[slash..])?;
        Ok(UnixAddress { bytes, _dir: Some(dir) })
    }

    /// The pointer and the length that the kernel takes.
    pub(crate) fn parts(&self) -> (usize, usize) {
        (self.bytes.as_ptr() as usize, self.bytes.len())
    }
}
