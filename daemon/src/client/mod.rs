//! The shim's front: sessions in shared memory, and the loop that answers the doorbell.
//!
//! Sessions are files in the node directory, so a restarted daemon finds them, repeats their posted
//! writes, and answers the calls that were waiting. Garbage in a session ends that session only.

mod attach;
mod call;
mod dispatch;
mod doorbell;
mod futex;
mod session;
mod sessions;
mod yielding;

use std::io;
use std::path::Path;
use std::rc::Rc;

use mayfly_base::{assemble, task};
use mayfly_server::Dependencies;
use mayfly_vfs::{Caller, Vfs};
use tokio::task::spawn_local;

use self::dispatch::Dispatcher;
use self::sessions::Sessions;
use crate::activity::Recorder;

/// Starts to serve programs on the shim. Their posted writes are taken at once, and their calls
/// wait for `recovered`.
pub(crate) fn serve(
    vfs: &Rc<Vfs>,
    dependencies: &Dependencies,
    recorder: &Rc<Recorder>,
    node_dir: &Path,
    recovered: impl Future<Output = ()> + 'static,
) -> io::Result<()> {
    let Dependencies { rpc, ops, .. } = dependencies;
    let sessions = Rc::new(Sessions::new(vfs, rpc, recorder, node_dir));
    attach::resume_sessions(&sessions, vfs.shared_cache())?;
    vfs.fronts.attach_shim(sessions.clone());
    attach::listen(&sessions, rpc, node_dir)?;

    let owner = Caller::owner();
    let dispatcher =
        Rc::new(assemble!(Dispatcher { vfs, rpc, ops, recorder, sessions, owner; recovered }));
    doorbell::answer(vfs, rpc, &sessions, &dispatcher)?;
    task::start(async move {
        recovered.await;
        _ = dispatcher.recovered.set(());
    });
    spawn_local(sessions.reap());
    Ok(())
}
