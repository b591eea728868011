//! How sessions begin, survive a restart, and end. See `layout::ATTACH_SOCKET`.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mayfly_protocol::layout::{ATTACH_SOCKET, IN_USE_BYTE, SESSION_DIR};
use mayfly_protocol::limits::SESSIONS_MAX;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;

use super::Clients;
use super::session::{Client, Process};
use crate::{process_table, raw};

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

impl Clients {
    fn session_folder(&self) -> PathBuf {
        self.node.settings.node_folder.join(SESSION_DIR)
    }

    fn session_path(&self, id: u64) -> PathBuf {
        self.session_folder().join(format!("{id:016x}"))
    }

    pub(super) fn listen(&self) -> io::Result<UnixListener> {
        let path = self.node.settings.node_folder.join(ATTACH_SOCKET);
        _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(listener)
    }

    pub(super) async fn accept(self: Rc<Self>, listener: UnixListener) {
        // Ids are never used twice, since they are part of the ids of changes.
        for id in u64::from(self.node.identity.incarnation) << 32.. {
            match listener.accept().await {
                Ok((stream, _)) => _ = spawn_local(self.clone().attach(stream, id)),
                Err(error) => {
                    tracing::warn!("cannot accept a client: {error}");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    async fn attach(self: Rc<Self>, mut stream: UnixStream, id: u64) {
        let client = self.begin_session(&stream, id);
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
            _ = tokio::time::timeout(self.node.settings.deadline, stream.read_u8()).await;
            client.attached.set(true);
        }
    }

    fn begin_session(&self, stream: &UnixStream, id: u64) -> io::Result<Rc<Client>> {
        let credentials = stream.peer_cred()?;
        if credentials.uid() != self.owner.uid {
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        let free = || {
            let sessions = self.sessions.borrow();
            Some(sessions.iter().position(Option::is_none).unwrap_or(sessions.len()))
                .filter(|index| *index < SESSIONS_MAX)
        };
        let index = free().or_else(|| {
            self.remove_ended_sessions();
            free()
        });
        let index = index.ok_or(io::Error::from_raw_os_error(libc::ENFILE))?;
        let pid = credentials.pid().unwrap_or(0);
        let process = Process { pid, started: process_table::start_time(pid).unwrap_or(0) };
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.session_path(id))?;
        let client = Rc::new(Client::new(id, process, file)?);
        client.memory.index.store(index as u32, SeqCst);
        client.memory.pid.store(pid as u32, SeqCst);
        client.memory.started.store(process.started, SeqCst);
        self.seat(index, client.clone());
        Ok(client)
    }

    fn seat(&self, index: usize, client: Rc<Client>) {
        let mut sessions = self.sessions.borrow_mut();
        if sessions.len() <= index {
            sessions.resize(index + 1, None);
        }
        sessions[index] = Some(client);
        self.attached.notify_one();
    }

    /// Takes up the sessions of the daemon that was killed here, if there was one.
    pub(super) fn resume_sessions(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.session_folder())?;
        for entry in fs::read_dir(self.session_folder())? {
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
            let seated = self.sessions.borrow().get(index).is_some_and(Option::is_some);
            // Without a process, the kill came before any client heard of the session.
            if index >= SESSIONS_MAX
                || seated
                || (client.process.pid == 0 && !raw::is_locked(&client.file, IN_USE_BYTE))
            {
                client.memory.ended.store(1, SeqCst);
                fs::remove_file(entry.path())?;
                continue;
            }
            client.attached.set(true);
            client.flag_everything();
            _ = self.node.shared_cache().doorbell.ring(index);
            self.seat(index, Rc::new(client));
        }
        Ok(())
    }

    /// Clears away the sessions whose process has ended, once their writes are safe.
    pub(super) fn remove_ended_sessions(&self) {
        let sessions = self.sessions.borrow().clone();
        let mut ended = Vec::new();
        for (index, client) in
            sessions.into_iter().enumerate().filter_map(|(index, client)| Some((index, client?)))
        {
            client.return_buffers();
            if client.attached.get() && !raw::is_locked(&client.file, IN_USE_BYTE) {
                // It may have been killed between posting a write and ringing for it.
                client.flag_everything();
                client.memory.new_requests.store(0, SeqCst);
                client.collect_writes(
                    self.node.shared_cache().doorbell.write_sequence.load(SeqCst),
                    &mut self.held_back.borrow_mut(),
                );
                ended.push((index, client));
            }
        }
        self.take_writes();
        for (index, client) in ended.into_iter().filter(|(_, client)| !client.has_writes()) {
            client.report_kill(&self.node);
            client.memory.ended.store(1, SeqCst);
            _ = fs::remove_file(self.session_path(client.id));
            self.sessions.borrow_mut()[index] = None;
        }
    }
}
