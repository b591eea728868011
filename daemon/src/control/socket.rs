//! The daemon's end of the control socket. Only the daemon's own user is heard.

use std::cell::Cell;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use mayfly_staging::Progress;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, sleep, timeout};

use super::messages::{Event, HEARTBEAT, SOCKET, VERSION};
use super::service::Control;

const REQUEST_BYTES_MAX: u64 = 1 << 20;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Starts to answer the command.
pub(crate) fn listen(control: Rc<Control>, node_dir: &Path) -> io::Result<()> {
    let path = node_dir.join(SOCKET);
    // A killed daemon leaves its socket behind.
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;

    tokio::task::spawn_local(async move {
        let owner = nix::unistd::geteuid().as_raw();
        loop {
            match listener.accept().await {
                Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| peer.uid() == owner) => {
                    tokio::task::spawn_local(converse(control.clone(), stream));
                }
                Ok(_) => tracing::warn!("turned away another user at the control socket"),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    });
    Ok(())
}

async fn converse(control: Rc<Control>, mut stream: UnixStream) -> Result<()> {
    let (reader, mut writer) = stream.split();
    let mut reader = BufReader::new(reader.take(REQUEST_BYTES_MAX));
    send(&mut writer, &Event::Hello { version: VERSION }).await?;
    let mut line = String::new();
    timeout(control.rpc.deadline(), reader.read_line(&mut line)).await??;

    let progress = Cell::new(None);
    let work = async { control.perform(serde_json::from_str(&line)?, &progress).await };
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
