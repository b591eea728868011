//! Gives staging its handles on the node, and the node's calls to staging's parts.

use std::rc::Rc;

use mayfly_protocol::Rank;

use crate::error::Result;
use crate::node::Node;
use crate::peer::Call;
use crate::staging::job::{Counts, EndJob, PollJob};
use crate::staging::report::{Outcome, Progress, Status};
use crate::staging::service::Staging;
use crate::staging::settings::Settings;
use crate::staging::stage_in::{FillChunks, StageDir, StageFiles, StageLinkedFile};
use crate::staging::writeback::{
    CopyResult, ExportFile, FinishDrain, PollDrain, StartDrain, WaitForDrains, WriteRange,
};

/// Builds staging. A task owns it, since it holds the node.
pub(crate) fn start(node: &Node) {
    let settings = Settings {
        scratch: node.settings.scratch.clone(),
        secret: node.settings.secret,
        memory_bytes: node.settings.memory_bytes,
        deadline: node.settings.deadline,
        store_id: node.identity.birth,
    };
    let staging = Rc::new(Staging::new(node.clone(), node.clone(), settings));
    node.staging.replace(Rc::downgrade(&staging));
    tokio::task::spawn_local(async move {
        let _staging = staging;
        std::future::pending::<()>().await
    });
}

pub(crate) fn of(node: &Node) -> Rc<Staging> {
    node.staging.borrow().upgrade().expect("staging lives as long as the node's tasks")
}

pub(crate) fn status(node: &Node) -> Status {
    Status {
        dataset_source_bytes: node.counters.source_bytes.get(),
        drains: of(node).drains.status(),
    }
}

macro_rules! handlers {
    ($($call:ty => $part:ident.$method:ident -> $reply:ty,)*) => {$(
        impl Call for $call {
            type Reply = $reply;

            async fn serve(self, node: &Node, _from: Rank) -> Result<$reply> {
                of(node).$part.$method(self).await
            }
        }
    )*};
}

handlers! {
    PollJob => jobs.poll -> Option<Counts>,
    EndJob => jobs.end -> (),
    StageDir => stage_in.stage_dir -> Outcome,
    StageFiles => stage_in.stage_files -> Outcome,
    StageLinkedFile => stage_in.stage_linked_file -> Outcome,
    FillChunks => stage_in.fill_chunks -> Result<()>,
    ExportFile => exporter.export_file -> Result<CopyResult>,
    WriteRange => exporter.write_range -> Result<Option<String>>,
    StartDrain => drains.serve_start -> (),
    WaitForDrains => drains.serve_wait -> Outcome,
    FinishDrain => drains.serve_finish -> Outcome,
    PollDrain => drains.serve_poll -> Option<Progress>,
}
