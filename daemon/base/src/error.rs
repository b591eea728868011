//! The daemon's one error type: an errno for the program, and a cause for the log.

use std::{fmt, io};

use mayfly_protocol::Errno;
use rkyv::{Archive, Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub errno: Errno,
    /// Absent for the ordinary answers of a file system, such as `ENOENT`.
    pub cause: Option<String>,
}

impl Error {
    pub fn new(errno: Errno, cause: impl fmt::Display) -> Error {
        Error { errno, cause: Some(cause.to_string()) }
    }

    /// Bytes beside a request were damaged on their way, and nothing was done: it is sent again.
    pub fn garbled(what: &str) -> Error {
        Error::new(Errno(libc::EBADMSG), format!("{what} were damaged on their way"))
    }

    pub fn is_garbled(&self) -> bool {
        self.errno.0 == libc::EBADMSG
    }

    /// A request has waited past its expiry, and did nothing more: it is sent again if still wanted.
    pub fn expired() -> Error {
        Error::new(Errno(libc::ETIME), "a request expired before it was served")
    }

    pub fn is_expired(&self) -> bool {
        self.errno.0 == libc::ETIME
    }

    /// The cluster map has put a request's target elsewhere. The request may have been served.
    pub fn moved() -> Error {
        Error::new(Errno(libc::EREMCHG), "a partition has moved to another node")
    }

    pub fn is_moved(&self) -> bool {
        self.errno.0 == libc::EREMCHG
    }

    pub fn io(cause: impl fmt::Display) -> Error {
        Error::new(Errno::EIO, cause)
    }
}

/// Fails with `errno` unless `condition` holds.
pub fn ensure(condition: bool, errno: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(errno.into()) }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Error {
        Error { errno, cause: None }
    }
}

/// A failure of scratch. Its errno is not the program's business, unless it is a lack of space.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        match error.raw_os_error() {
            Some(libc::ENOSPC | libc::EDQUOT) => Error::new(Errno::ENOSPC, "scratch is full"),
            _ => Error::io(error),
        }
    }
}

impl From<nix::Error> for Error {
    fn from(error: nix::Error) -> Error {
        io::Error::from(error).into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Some(cause) => f.write_str(cause),
            None => f.write_str(nix::Error::from_raw(self.errno.0).desc()),
        }
    }
}

impl std::error::Error for Error {}
