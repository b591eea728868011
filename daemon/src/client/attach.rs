//! How sessions begin, and survive a restart. See `layout::ATTACH_SOCKET`.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mayfly_base::io::is_locked;
use mayfly_base::{USER, process_table};
use mayfly_protocol::layout::{ATTACH_SOCKET, IN_USE_BYTE};
use mayfly_protocol::shared_cache::SharedCache;
use mayfly_rpc::Rpc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;

use super::session::{Client, Process};
use super::sessions::Sessions;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Accepts clients from now on.
pub(super) fn listen(sessions: &Rc<Sessions>, rpc: &Rpc, node_dir: &Path) -> io::Result<()> {
    let path = node_dir.join(ATTACH_SOCKET);
    _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    // Ids are never used twice, since they are part of the ids of changes.
    let ids = u64::from(rpc.incarnation()) << 32..;
    let (sessions, timeout) = (sessions.clone(), rpc.deadline());
    spawn_local(async move {
        for id in ids {
            match listener.accept().await {
                Ok((stream, _)) => _ = spawn_local(attach(sessions.clone(), stream, id, timeout)),
                Err(error) => {
                    tracing::warn!("cannot accept a client: {error}");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    });
    Ok(())
}

async fn attach(sessions: Rc<Sessions>, mut stream: UnixStream, id: u64, timeout: Duration) {
    let client = begin_session(&sessions, &stream, id);
    let answer = match &client {
        Ok(_) => id as i64,
        Err(error) => {
            tracing::warn!("turned a client away: {error}");
            -i64::from(error.raw_os_error().unwrap_or(libc::EIO))
        }
    };
    _ = stream.write_all(&answer.to_le_bytes()).await;
    if let Ok(client) = client {
        // The client closes the socket once it holds the session's lock.
        _ = tokio::time::timeout(timeout, stream.read_u8()).await;
        client.attached.set(true);
    }
}

fn begin_session(sessions: &Sessions, stream: &UnixStream, id: u64) -> io::Result<Rc<Client>> {
    let credentials = stream.peer_cred()?;
    if credentials.uid() != USER.uid {
        return Err(io::Error::from_raw_os_error(libc::EACCES));
    }
    let index = sessions.find_free().ok_or(io::Error::from_raw_os_error(libc::ENFILE))?;
    let pid = credentials.pid().unwrap_or(0);
    let process = Process { pid, started: process_table::start_time(pid).unwrap_or(0) };
    let file = File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(sessions.path(id))?;
    let client = Rc::new(Client::new(id, process, file)?);
    client.memory.index.store(index as u32, SeqCst);
    client.memory.pid.store(pid as u32, SeqCst);
    client.memory.started.store(process.started, SeqCst);
    sessions.insert(index, client.clone());
    Ok(client)
}

/// Takes up the sessions of the daemon that was killed here, if there was one.
pub(super) fn resume_sessions(sessions: &Sessions, shared_cache: &SharedCache) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(&sessions.dir)?;
    for entry in fs::read_dir(&sessions.dir)? {
        let entry = entry?;
        let Some(id) =
            entry.file_name().to_str().and_then(|name| u64::from_str_radix(name, 16).ok())
        else {
            continue;
        };
        let file = File::options().read(true).write(true).open(entry.path())?;
        let mut client = Client::new(id, Process { pid: 0, started: 0 }, file)?;
        client.process = Process {
            pid: client.memory.pid.load(SeqCst) as i32,
            started: client.memory.started.load(SeqCst),
        };
        let index = client.memory.index.load(SeqCst) as usize;
        // Without a process, the kill came before any client heard of the session.
        if !sessions.is_free(index)
            || (client.process.pid == 0 && !is_locked(&client.file, IN_USE_BYTE))
        {
            client.memory.ended.store(1, SeqCst);
            fs::remove_file(entry.path())?;
            continue;
        }
        client.attached.set(true);
        client.flag_everything();
        _ = shared_cache.doorbell.ring(index);
        sessions.insert(index, Rc::new(client));
    }
    Ok(())
}
