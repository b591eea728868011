//! The names under which file systems are reported. Any other name is a baseline's.

pub(crate) const SHIM: &str = "mayfly";
/// Through FUSE alone; outside the mount, the shim with FUSE mounted beside it.
pub(crate) const FUSE: &str = "mayfly, FUSE";
/// Is shown as a baseline.
pub(crate) const UNENCRYPTED: &str = "--encrypt control";

// A reference is the same work without a shared file system. A work has one at most.
pub(crate) const TMPFS: &str = "tmpfs";
pub(crate) const DISK: &str = "disk";
pub(crate) const NO_SHIM: &str = "no shim";
pub(crate) const COPY: &str = "cp -a";
pub(crate) const DIRECT: &str = "direct";
pub(crate) const ONE_DISK: &str = "one disk";
pub(crate) const TCP: &str = "plain TCP";

pub(super) fn is_reference(name: &str) -> bool {
    [TMPFS, DISK, NO_SHIM, COPY, DIRECT, ONE_DISK, TCP].contains(&name)
}

pub(super) fn is_mayfly(name: &str) -> bool {
    [SHIM, FUSE].contains(&name)
}
