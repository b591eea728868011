//! Where a client finds its daemon, and how the files that they share are named.
//!
//! A node has a *node folder* (socket, board, sessions), in memory where possible, and an *image
//! folder* in scratch, whose path is on the board. Only their owner can enter either.

use crate::Ino;

/// The variable that holds the mount's path.
pub const MOUNT_VARIABLE: &str = "MAYFLY_MOUNT";
/// The variable that holds the node folder's path.
pub const NODE_FOLDER_VARIABLE: &str = "MAYFLY_NODE_DIR";

/// The name of every instance's copy of the shim.
pub const SHIM_FILE: &str = "libmayfly.so";

/// Whether a library's path is that of some instance's shim.
pub fn is_shim(library: &[u8]) -> bool {
    library.strip_suffix(SHIM_FILE.as_bytes()).is_some_and(|folder| folder.ends_with(b"/"))
}

/// In the node folder: the Unix stream socket that hands out sessions.
///
/// A client connects and reads 8 bytes: the session's id, little-endian, or a negated errno. It
/// opens `sessions/<id in 16 hex digits>`, takes a read OFD lock on [`IN_USE_BYTE`], maps the
/// file with `MADV_DONTFORK`, and closes the file and then the socket. The mapping keeps the lock,
/// so the session ends with exec or exit and costs the program no descriptor.
pub const ATTACH_SOCKET: &str = "attach";
/// In the node folder: the [`Board`](crate::board::Board).
pub const BOARD_FILE: &str = "board";
/// In the node folder: one [`Session`](crate::session::Session) file per client process.
pub const SESSION_FOLDER: &str = "sessions";
/// In the node folder: the patcher's cached plans.
pub const PLAN_FOLDER: &str = "plans";
/// In the node folder: a link to each program that ran with neither the shim nor FUSE.
pub const UNSERVED_FOLDER: &str = "unserved";

/// A read OFD lock on this byte says that an image or a session is in use.
pub const IN_USE_BYTE: i64 = 0;
/// A description that can write an image also locks this byte, which follows [`IN_USE_BYTE`].
///
/// A write-only description cannot take a read lock, so its image is opened for both.
pub const WRITER_BYTE: i64 = 1;
/// A description that owns `flock` or OFD locks marks itself by locking one byte from here on.
pub const FIRST_TOKEN_BYTE: i64 = 4;

/// What an entry of the image folder stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StandIn {
    /// A regular file's image. The daemon removes it only while nobody locks [`IN_USE_BYTE`].
    Image,
    /// A complete image of an immutable file. It is never changed, only unlinked, so a descriptor
    /// on it needs no lock and no check.
    Whole,
    /// An empty directory that serves as working directory or directory descriptor.
    Directory,
    /// This node's FIFO or socket for a special inode.
    Special,
    /// A private copy of an image to execute.
    Executable,
}

const SUFFIXES: [(StandIn, u8); 5] = [
    (StandIn::Image, b'i'),
    (StandIn::Whole, b'w'),
    (StandIn::Directory, b'd'),
    (StandIn::Special, b's'),
    (StandIn::Executable, b'x'),
];

impl StandIn {
    /// The name in the image folder: the id in 16 hex digits, and a letter.
    ///
    /// Clients create the stand-ins that they need, except [`StandIn::Whole`]; the daemon removes
    /// them.
    pub fn name(self, ino: Ino) -> [u8; 17] {
        let mut name = [0; 17];
        for (place, digit) in name.iter_mut().take(16).rev().enumerate() {
            *digit = b"0123456789abcdef"[(ino.0 >> (4 * place)) as usize & 15];
        }
        name[16] = SUFFIXES[self as usize].1;
        name
    }

    /// The inverse of [`StandIn::name`].
    pub fn parse(name: &[u8]) -> Option<(StandIn, Ino)> {
        let (digits, &[suffix]) = name.split_at_checked(16)? else {
            return None;
        };
        let ino = u64::from_str_radix(core::str::from_utf8(digits).ok()?, 16).ok()?;
        let (stand_in, _) = SUFFIXES.into_iter().find(|(_, letter)| *letter == suffix)?;
        Some((stand_in, Ino(ino)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lead_back_to_their_inode() {
        let ino = Ino(0x0003_0000_0000_00af);
        assert_eq!(&StandIn::Image.name(ino), b"00030000000000afi");
        for (stand_in, _) in SUFFIXES {
            assert_eq!(StandIn::parse(&stand_in.name(ino)), Some((stand_in, ino)));
        }
        assert_eq!(StandIn::parse(b"00030000000000af"), None);
    }
}
