//! Files that are made below a drain stay on their writer's node, which also copies them out.

use std::rc::Rc;

use futures::future::join_all;
use mayfly_base::Result;
use mayfly_protocol::Rank;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_rpc::{Call, Router, Rpc};
use mayfly_server::api::Facts;
use rkyv::{Archive, Deserialize, Serialize};

use crate::mount::Mount;
use crate::saved;
use crate::settings::Settings;

const SAVED_AS: &str = "local-paths";

#[derive(Archive, Serialize, Deserialize)]
struct AddLocalPath(Vec<u8>);

impl Call for AddLocalPath {
    type Reply = ();
}

/// Adds the handler, and takes up the paths of a daemon that was killed here.
pub(crate) fn serve(router: &Router, mount: &Mount, settings: &Rc<Settings>) -> Result<()> {
    let (paths, settings) = (&mount.vfs.names.local_paths, settings.clone());
    saved::load::<Vec<u8>>(&settings.scratch, SAVED_AS)?.into_iter().for_each(|it| paths.add(it));
    router.add(paths, async move |paths, AddLocalPath(path), _| {
        paths.add(path);
        saved::store(&settings.scratch, SAVED_AS, &paths.all())
    });
    Ok(())
}

/// Tells every node of a drained path. One that does not hear goes on hashing its new files.
pub(super) async fn announce(rpc: &Rpc, path: &[u8]) {
    let tell = async |rank| {
        if let Err(error) = rpc.call(rank, AddLocalPath(path.into())).await {
            tracing::warn!(
                "node {rank} may not keep the files that it writes for a drain: {error}"
            );
        }
    };
    join_all(rpc.map().ranks().map(tell)).await;
}

/// The node that has the byte at `offset` because it wrote the file, or else has its second copy.
pub(super) fn keeper(rpc: &Rpc, facts: &Facts, offset: u64) -> Option<Rank> {
    let (writer, chunks) = facts.layout.local_chunks()?;
    let replica = rpc.map().replica(writer).filter(|_| rpc.check(writer).is_err());
    chunks.contains(&(offset / CHUNK_BYTES)).then(|| replica.unwrap_or(rpc.map().primary(writer)))
}
