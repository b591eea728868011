//! Who a request comes from.

use fuser::RequestId;
use mayfly_vfs::Caller;

/// The thread that has made a request.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) pid: u32,
    pub(super) request: RequestId,
    /// Other users may come in. The kernel then checks permissions, as only it knows their groups.
    pub(super) is_checked: bool,
}

impl Sender {
    pub(super) fn caller(self) -> Caller {
        if self.is_checked { Caller::unchecked(self.uid, self.gid) } else { Caller::owner() }
    }
}
