//! The list of all calls between daemons, which gives each its number on the wire.

use mayfly_protocol::Rank;

use crate::node::Node;
use crate::peer::{self, Answer, Expiry, Frame, Numbered};
use crate::{cache, control, dataset, home, staging};

macro_rules! calls {
    ($($call:ty,)*) => {
        calls!(@number 0; $($call,)*);

        pub(crate) fn dispatch(node: &Node, from: Rank, request: Frame, expiry: Expiry) -> Option<Answer> {
            node.recorder.stir();
            $(if request.call == <$call as Numbered>::NUMBER {
                return peer::answer::<$call>(node.clone(), from, request, expiry);
            })*
            None
        }
    };
    (@number $number:expr; $call:ty, $($rest:ty,)*) => {
        impl Numbered for $call {
            const NUMBER: u16 = $number;
        }
        calls!(@number <$call as Numbered>::NUMBER + 1; $($rest,)*);
    };
    (@number $number:expr;) => {};
}

// A call's number is its place in this list.
calls! {
    peer::Ping,
    home::Lookup,
    home::Describe,
    home::FetchOrRefer,
    home::Fetch,
    home::PassOn,
    home::StorePieces,
    home::Create,
    home::Commit,
    home::Unlink,
    home::Link,
    home::Rename,
    home::Install,
    home::CountMoves,
    home::MoveDirectory,
    home::ChangeLink,
    home::SetAttr,
    home::Append,
    home::SetMapper,
    home::Release,
    home::Enlist,
    home::EnlistThrough,
    home::PollShare,
    home::Members,
    home::ListShare,
    home::Cut,
    home::CutCached,
    home::Discard,
    home::FindBlock,
    home::Repair,
    home::GetXattrs,
    home::SetXattr,
    home::SetLock,
    home::TestLock,
    home::Mirror,
    home::Rejoin,
    home::GetSpace,
    home::Audit,
    home::FindRot,
    home::Fingerprints,
    home::Abandon,
    home::AnnounceWriter,
    home::GetFacts,
    home::SetWatch,
    home::GetTime,
    home::ReadChanges,
    home::SignalChanges,
    home::ListBindings,
    home::Recall,
    home::Quiesce,
    cache::FindWriters,
    cache::FindOwnWriters,
    cache::Refresh,
    cache::CheckMapping,
    cache::WriteMapped,
    home::ProbeLock,
    control::Describe,
    control::Recollect,
    control::ReadLog,
    control::CommitAll,
    control::Arrive,
    control::Post,
    control::Stop,
    control::CountUnsaved,
    staging::StageDir,
    staging::StageFiles,
    staging::StageLinkedFile,
    staging::FillChunks,
    staging::ExportFile,
    staging::WriteRange,
    staging::PollJob,
    staging::EndJob,
    staging::StartDrain,
    staging::WaitForDrains,
    staging::FinishDrain,
    staging::PollDrain,
    dataset::AttachDataset,
    dataset::DescribeItem,
    dataset::ListSource,
    dataset::FetchFromSource,
    dataset::PassOnFromSource,
    dataset::AuditKept,
    dataset::CompareSeen,
    dataset::PreloadDir,
    dataset::PreloadFiles,
}
