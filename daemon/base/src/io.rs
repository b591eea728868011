//! Calls on files that the standard library lacks.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Reads `length` bytes from `offset`, or fewer at the end of the file, without zeroing them first.
pub fn read_up_to(file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::<u8>::with_capacity(length);
    while bytes.len() < length {
        let done = bytes.len();
        let rest = bytes.spare_capacity_mut().as_mut_ptr().cast();
        // SAFETY: the vector has space for `length - done` more bytes.
        match unsafe {
            libc::pread(file.as_raw_fd(), rest, length - done, (offset + done as u64) as i64)
        } {
            0 => break,
            // SAFETY: the kernel has filled that many.
            count @ 1.. => unsafe { bytes.set_len(done + count as usize) },
            _ if nix::Error::last() == nix::Error::EINTR => {}
            _ => return Err(io::Error::last_os_error()),
        }
    }
    Ok(bytes)
}

/// Whether any other description has locked `byte` of the file. In doubt, it has.
pub fn is_locked(file: &File, byte: i64) -> bool {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    nix::fcntl::fcntl(file, nix::fcntl::F_OFD_GETLK(&mut lock)).is_err()
        || lock.l_type != libc::F_UNLCK as i16
}
