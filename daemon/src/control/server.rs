//! The daemon's end of the control socket. Only the daemon's own user is heard.

use std::cell::Cell;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::Result;
use mayfly_protocol::{Errno, Ino, Rank};
use serde_json::{Value, to_value};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, sleep, timeout};

use super::messages::{Event, HEARTBEAT, Request, SOCKET, VERSION};
use super::{barrier, check, history, notes, status, stop, transfer, unsaved};
use crate::node::Node;
use crate::staging::{self, Progress};

const REQUEST_BYTES_MAX: u64 = 1 << 20;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Starts to answer the command. `host` is this machine's name in the status.
pub(crate) fn serve(node: &Node, host: &str) -> io::Result<()> {
    node.control.host.get_or_init(|| host.to_owned());
    let path = node.settings.node_folder.join(SOCKET);
    // A killed daemon leaves its socket behind.
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    let node = node.clone();
    tokio::task::spawn_local(async move {
        let owner = nix::unistd::geteuid().as_raw();
        loop {
            match listener.accept().await {
                Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| peer.uid() == owner) => {
                    tokio::task::spawn_local(converse(node.clone(), stream));
                }
                Ok(_) => tracing::warn!("turned away another user at the control socket"),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    });
    Ok(())
}

async fn converse(node: Node, mut stream: UnixStream) -> Result<()> {
    let (reader, mut writer) = stream.split();
    let mut reader = BufReader::new(reader.take(REQUEST_BYTES_MAX));
    send(&mut writer, &Event::Hello { version: VERSION }).await?;
    let mut line = String::new();
    timeout(node.settings.deadline, reader.read_line(&mut line)).await??;

    let progress = Cell::new(None);
    let work = async { perform(&node, serde_json::from_str(&line)?, &progress).await };
    let reply = tokio::select! {
        reply = work => reply,
        failed = keep_talking(&mut writer, &progress) => return failed,
        _ = reader.read_u8() => return Ok(()),
    };
    let event = reply.map_or_else(|error| Event::Failed(format!("{error:#}")), Event::Done);
    send(&mut writer, &event).await
}

/// Reports progress, or at least life. It runs beside the work, which a stopped reader must not stop.
async fn keep_talking(
    writer: &mut (impl AsyncWrite + Unpin),
    progress: &Cell<Option<Progress>>,
) -> Result<()> {
    let mut spoke = Instant::now();
    loop {
        sleep(PROGRESS_INTERVAL).await;
        let alive = (spoke.elapsed() >= HEARTBEAT).then_some(Event::Alive);
        if let Some(event) = progress.take().map(Event::Progress).or(alive) {
            send(writer, &event).await?;
            spoke = Instant::now();
        }
    }
}

async fn send(writer: &mut (impl AsyncWrite + Unpin), event: &Event) -> Result<()> {
    Ok(writer.write_all((serde_json::to_string(event)? + "\n").as_bytes()).await?)
}

async fn perform(node: &Node, request: Request, latest: &Cell<Option<Progress>>) -> Result<Value> {
    Ok(match request {
        Request::Status => to_value(status::collect(node).await),
        Request::OwnStatus => to_value(status::describe(node)),
        Request::History { age } => to_value(history::collect(node, age).await),
        Request::Logs => to_value(history::collect_logs(node).await),
        Request::Check => to_value(check::check(node).await),
        Request::Transfer { verb, transfer, options } => {
            let progress = |progress: &Progress| latest.set(Some(*progress));
            to_value(transfer::perform(node, verb, &transfer, &options, progress).await)
        }
        Request::WaitForDrains => to_value(staging::of(node).drains.wait().await),
        Request::IsAbsent { path } => {
            let found = node.resolve(&node.owner(), Ino::ROOT, &path, false).await;
            to_value(!path.is_empty() && found.is_err_and(|error| error.errno == Errno::ENOENT))
        }
        Request::Gather { barrier, patience, trouble } => {
            to_value(barrier::gather(node, barrier, patience, trouble).await?)
        }
        Request::IsAlive { rank } => {
            to_value(rank < node.settings.nodes && barrier::is_alive(node, Rank(rank)).await)
        }
        Request::Announce { note, text } => to_value(notes::announce(node, note, &text).await),
        Request::CountUnsaved { saved, down } => to_value(unsaved::count(node, saved, &down).await),
        Request::Stop { spared, discard } => {
            stop::stop_all(node, &spared, discard).await;
            Ok(Value::Null)
        }
    }?)
}
