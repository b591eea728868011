//! What every handler of a request is given, and how it finds the paths in one.

use mayfly_base::{Error, Result};
use mayfly_protocol::Attr;
use mayfly_protocol::message::At;
use mayfly_rpc::Rpc;
use mayfly_server::api::Name;
use mayfly_storage::metadata::Op;
use mayfly_vfs::{Caller, Vfs, Walk, WalkError};

use crate::activity::Recorder;
use crate::client::call::Call;
use crate::client::sessions::Sessions;

/// Why a request has no ordinary reply.
pub(super) enum Stop {
    Failed(Error),
    Escaped { path: Vec<u8>, second: bool },
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Stop {
        Stop::Failed(error.into())
    }
}

pub(super) fn stop(second: bool) -> impl Fn(WalkError) -> Stop {
    move |error| match error {
        WalkError::Failed(error) => Stop::Failed(error),
        WalkError::Escaped(path) => Stop::Escaped { path, second },
    }
}

pub(super) fn last_name(walk: &Walk<'_>) -> Name {
    Name::new(walk.last().0, walk.last().1)
}

pub(super) struct Serving<'a> {
    pub(super) vfs: &'a Vfs,
    pub(super) rpc: &'a Rpc,
    pub(super) recorder: &'a Recorder,
    pub(super) sessions: &'a Sessions,
    pub(super) call: &'a Call,
    pub(super) owner: &'a Caller,
    /// The owner, for a change that is named `op`.
    pub(super) caller: Caller,
    pub(super) op: Op,
}

impl Serving<'_> {
    pub(super) fn walk(&self, at: At) -> Result<Walk<'_>> {
        Ok(self.vfs.walk(&self.caller, at.start, self.call.bytes(at.path)?))
    }

    pub(super) async fn resolve(&self, at: At, follow: bool) -> Result<Attr, Stop> {
        self.walk(at)?.resolve(follow).await.map_err(stop(false))
    }
}
