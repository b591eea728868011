//! Where a client finds its daemon, and how the files that they share are named.
//!
//! A node has a *node directory* (socket, shared cache, sessions), in memory where possible, and a
//! *backing directory* in scratch, whose path is on the shared cache. Only their owner can enter
//! either.

use crate::Ino;

/// The variable that holds the mount's path.
pub const MOUNT_VARIABLE: &str = "MAYFLY_MOUNT";
/// The variable that holds the node directory's path.
pub const NODE_DIR_VARIABLE: &str = "MAYFLY_NODE_DIR";

/// The variable that lists the real paths of what is served in place. Two slashes stand between one
/// path's last name and the next one's first, which no real path has within it.
pub const IN_PLACE_VARIABLE: &str = "MAYFLY_IN_PLACE";
/// At the top of the mount: has what is served in place, each at its real path.
pub const IN_PLACE_DIR: &str = ".in-place";
/// The longest value of [`IN_PLACE_VARIABLE`].
pub const IN_PLACE_BYTES_MAX: usize = 8 << 10;
/// The name of every instance's copy of the shim.
pub const SHIM_FILE: &str = "libmayfly.so";

/// The real path of what is served in place at this path from the top of the mount.
pub fn in_place(path: &[u8]) -> Option<&[u8]> {
    path.strip_prefix(IN_PLACE_DIR.as_bytes()).filter(|rest| matches!(rest, [] | [b'/', ..]))
}

/// Whether a library's path is that of some instance's shim.
pub fn is_shim(library: &[u8]) -> bool {
    library.strip_suffix(SHIM_FILE.as_bytes()).is_some_and(|directory| directory.ends_with(b"/"))
}

/// In the node directory: the Unix stream socket that hands out sessions.
///
/// A client connects and reads 8 bytes: the session's id, little-endian, or a negated errno. It
/// opens `sessions/<id in 16 hex digits>`, takes a read OFD lock on [`IN_USE_BYTE`], maps the
/// file with `MADV_DONTFORK`, and closes the file and then the socket. The mapping keeps the lock,
/// so the session ends with exec or exit and costs the program no descriptor.
pub const ATTACH_SOCKET: &str = "attach";
/// In the node directory: the [`SharedCache`](crate::shared_cache::SharedCache).
pub const SHARED_CACHE_FILE: &str = "shared-cache";
/// In the node directory: one [`Session`](crate::session::Session) file per client process.
pub const SESSION_DIR: &str = "sessions";
/// In the node directory: the patcher's cached plans.
pub const PLAN_DIR: &str = "plans";
/// In the node directory: a link to each program that ran with neither the shim nor FUSE.
pub const UNSERVED_DIR: &str = "unserved";

/// In the node directory: present if a process can make a user namespace, and mount in it.
pub const NAMESPACES_FILE: &str = "namespaces";

/// A read OFD lock on this byte says that a backing file or a session is in use.
pub const IN_USE_BYTE: i64 = 0;
/// A description that can write a backing file also locks this byte, which follows [`IN_USE_BYTE`].
///
/// A write-only description cannot take a read lock, so its backing file is opened for both.
pub const WRITER_BYTE: i64 = 1;
/// A description that owns `flock` or OFD locks marks itself by locking one byte from here on.
pub const FIRST_TOKEN_BYTE: i64 = 4;

/// What an entry of the backing directory stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placeholder {
    /// A regular file's backing file. The daemon removes it only while nobody locks
    /// [`IN_USE_BYTE`].
    BackingFile,
    /// A complete backing file of an immutable file. It is never changed, only unlinked, so a
    /// descriptor on it needs no lock and no check.
    WholeFile,
    /// An empty directory that serves as working directory or directory descriptor.
    Directory,
    /// This node's FIFO or socket for a special inode.
    Special,
    /// A private copy of a backing file to execute.
    Executable,
}

const SUFFIXES: [(Placeholder, u8); 5] = [
    (Placeholder::BackingFile, b'i'),
    (Placeholder::WholeFile, b'w'),
    (Placeholder::Directory, b'd'),
    (Placeholder::Special, b's'),
    (Placeholder::Executable, b'x'),
];

impl Placeholder {
    /// The name in the backing directory: the id in 16 hex digits, and a letter.
    ///
    /// Clients create the placeholders that they need, except [`Placeholder::WholeFile`]; the
    /// daemon removes them.
    pub fn name(self, ino: Ino) -> [u8; 17] {
        let mut name = [0; 17];
        for (place, digit) in name.iter_mut().take(16).rev().enumerate() {
            *digit = b"0123456789abcdef"[(ino.0 >> (4 * place)) as usize & 15];
        }
        name[16] = SUFFIXES[self as usize].1;
        name
    }

    /// The inverse of [`Placeholder::name`].
    pub fn parse(name: &[u8]) -> Option<(Placeholder, Ino)> {
        let (digits, &[suffix]) = name.split_at_checked(16)? else {
            return None;
        };
        let ino = u64::from_str_radix(core::str::from_utf8(digits).ok()?, 16).ok()?;
        let (placeholder, _) = SUFFIXES.into_iter().find(|(_, letter)| *letter == suffix)?;
        Some((placeholder, Ino(ino)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lead_back_to_their_inode() {
        let ino = Ino(0x0003_0000_0000_00af);
        assert_eq!(&Placeholder::BackingFile.name(ino), b"00030000000000afi");
        for (placeholder, _) in SUFFIXES {
            assert_eq!(Placeholder::parse(&placeholder.name(ino)), Some((placeholder, ino)));
        }
        assert_eq!(Placeholder::parse(b"00030000000000af"), None);
    }
}
