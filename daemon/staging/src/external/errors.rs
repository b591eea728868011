//! Failures of a source or destination, and which of them may pass by themselves.

use std::io::{self, ErrorKind};

use mayfly_base::Error;
use mayfly_protocol::Errno;

/// Whether a later try may succeed: the other side is down, busy or full, or its keys have expired.
pub(crate) fn is_transient(error: &io::Error) -> bool {
    use ErrorKind::*;
    match error.raw_os_error() {
        // What network file systems and FUSE give while their server is away.
        Some(libc::EIO | libc::ESTALE | libc::ESHUTDOWN | libc::EHOSTDOWN | libc::EREMOTEIO) => {
            true
        }
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => true,
        _ => matches!(
            error.kind(),
            StorageFull
                | QuotaExceeded
                | ResourceBusy
                | WouldBlock
                | Interrupted
                | TimedOut
                | NotConnected
                | ConnectionAborted
                | ConnectionRefused
                | ConnectionReset
                | HostUnreachable
                | NetworkDown
                | NetworkUnreachable
        ),
    }
}

/// The daemon's error for such a failure: `EAGAIN` if it is transient, and otherwise `EIO`.
pub(crate) fn failure(error: io::Error) -> Error {
    Error::new(if is_transient(&error) { Errno::EAGAIN } else { Errno::EIO }, error)
}

/// The error for a file that is no longer the one whose attributes were taken.
pub(crate) fn changed() -> io::Error {
    io::Error::new(io::ErrorKind::StaleNetworkFileHandle, "it changed while it was being read")
}
