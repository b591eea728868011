//! What a report needs beyond the status: the timeline, the busiest files, and the logs.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use mayfly_protocol::Ino;
use mayfly_protocol::busy_files::Traffic;
use mayfly_rpc::{Call, Router, Rpc};
use mayfly_staging::shown;
use mayfly_vfs::Vfs;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::status::{SILENT, as_json, ask_json};
use crate::activity::{Sample, Sampler, log};

const STEPS_MAX: u32 = 120;
const STEP_MIN: Duration = Duration::from_millis(50);
const FILES_PER_NODE: usize = 100;
const FILES_SHOWN: usize = 15;
/// What the logs of all nodes may come to.
const LOGS_BYTES_MAX: u64 = 12 << 20;

/// The life of an instance so far, over all nodes that answer.
#[derive(Default, Serialize, Deserialize)]
pub struct History {
    pub elapsed_seconds: f64,
    /// At even moments from the start until now, both included.
    pub samples: Vec<Sample>,
    pub busiest_files: Vec<BusyFile>,
}

/// The field names are a promise to users.
#[derive(Serialize, Deserialize)]
pub struct BusyFile {
    /// With odd bytes escaped. A file that has been deleted has none.
    pub path: Option<String>,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

/// Asks a node for its [`NodeHistory`], as JSON. The span ends now, so clocks need not agree.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct GetHistory {
    span_ms: u64,
    steps: u32,
}

#[derive(Serialize, Deserialize)]
struct NodeHistory {
    samples: Vec<Sample>,
    /// Each file's id, and its bytes read and written.
    files: Vec<[u64; 3]>,
}

impl Call for GetHistory {
    type Reply = Vec<u8>;
}

/// Answers for this node. `instance_dir` has its machine's log.
pub(super) fn serve(router: &Router, rpc: &Rpc, sampler: &Rc<Sampler>, instance_dir: PathBuf) {
    router.add(sampler, async |sampler, GetHistory { span_ms, steps }, _| {
        let files = busiest(sampler.recorder.busy_files(), FILES_PER_NODE);
        as_json(&NodeHistory {
            samples: sampler.timeline(Duration::from_millis(span_ms), steps.clamp(1, STEPS_MAX)),
            files: files.iter().map(|it| [it.ino.0, it.read_bytes, it.written_bytes]).collect(),
        })
    });
    let bytes_max = LOGS_BYTES_MAX / u64::from(rpc.map().nodes());
    router.add(&Rc::new(instance_dir), async move |dir, ReadLog, _| Ok(log::tail(dir, bytes_max)));
}

fn busiest(files: impl Iterator<Item = Traffic>, count: usize) -> Vec<Traffic> {
    let mut files: Vec<_> = files.collect();
    files.sort_by_key(|file| Reverse(file.bytes()));
    files.truncate(count);
    files
}

/// Goes back by `span`, which is the instance's age.
pub(super) async fn collect(rpc: &Rpc, vfs: &Vfs, span: Duration) -> History {
    let steps = (span.div_duration_f64(STEP_MIN) as u32).clamp(1, STEPS_MAX);
    let ask = |rank| ask_json(rpc, rank, GetHistory { span_ms: span.as_millis() as u64, steps });
    let mut replies: FuturesUnordered<_> = rpc.map().ranks().map(ask).collect();
    let mut samples = vec![Sample::default(); steps as usize + 1];
    let mut files = BTreeMap::new();
    while let Some(reply) = replies.next().await {
        let Some::<NodeHistory>(reply) = reply else { continue };
        for (sum, sample) in samples.iter_mut().zip(reply.samples) {
            *sum = sum.zip(sample, |sum, more| sum + more);
        }
        for [ino, read_bytes, written_bytes] in reply.files {
            let none = Traffic { ino: Ino(ino), read_bytes: 0, written_bytes: 0 };
            let sum = files.entry(ino).or_insert(none);
            sum.read_bytes = sum.read_bytes.saturating_add(read_bytes);
            sum.written_bytes = sum.written_bytes.saturating_add(written_bytes);
        }
    }
    let named = busiest(files.into_values(), FILES_SHOWN).into_iter().map(|file| async move {
        let path = timeout(SILENT, vfs.names.path_of(file.ino)).await.ok().and_then(Result::ok);
        let Traffic { read_bytes, written_bytes, .. } = file;
        BusyFile { path: path.as_deref().map(shown), read_bytes, written_bytes }
    });
    History { elapsed_seconds: span.as_secs_f64(), samples, busiest_files: join_all(named).await }
}

/// Asks a node for the end of its machine's log.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct ReadLog;

impl Call for ReadLog {
    type Reply = String;
}

/// The log of each rank's machine, unless the node does not answer.
pub(super) async fn collect_logs(rpc: &Rpc) -> Vec<Option<String>> {
    let ask = |rank| async move { timeout(SILENT, rpc.call(rank, ReadLog)).await.ok()?.ok() };
    join_all(rpc.map().ranks().map(ask)).await
}
