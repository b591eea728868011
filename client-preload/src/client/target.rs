//! A path as the daemon takes it, and the ways in which a call on it can end.

use mayfly_protocol::{Errno, Ino};

use crate::sys::text::Text;

/// Why a call on a path has no result.
pub(crate) enum Stop {
    Failed(Errno),
    /// The path left the mount; see [`Reply::Escaped`].
    Escaped {
        path: Text,
        second: bool,
    },
}

impl From<Errno> for Stop {
    fn from(error: Errno) -> Stop {
        Stop::Failed(error)
    }
}

impl From<Stop> for Errno {
    fn from(stop: Stop) -> Errno {
        match stop {
            Stop::Failed(error) => error,
            Stop::Escaped { .. } => Errno::EXDEV,
        }
    }
}

/// A relative path and the inode that it starts from.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) start: Ino,
    pub(crate) path: &'a [u8],
}

impl Target<'_> {
    pub(crate) fn inode(ino: Ino) -> Target<'static> {
        Target { start: ino, path: b"" }
    }
}
