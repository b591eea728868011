//! Empties the kernel's cache when a daemon has died.
//!
//! The kernel keeps the pages of a dead mount, and would show them to open files for ever. They can
//! be dropped only while the connection lives. So a daemon leaves a copy of its connection with its
//! supervisor, and keeps a list of the files that are open for reading in the node directory.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, IoSlice, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use mayfly_protocol::Ino;
use mayfly_protocol::limits::CHUNK_BYTES;
use nix::fcntl::{F_SETFL, OFlag, fcntl};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

const SOCKET: &str = "fuse";
const OPEN_FILES: &str = "fuse-files";
const EMPTYING_TIME_MAX: Duration = Duration::from_secs(10);
const FUSE_NOTIFY_INVAL_INODE: i32 = 2;
/// How many of the dead daemon's requests are failed between two looks for new ones.
const REQUESTS_PER_SWEEP: u64 = 1024;

/// The daemon's list: a word for each file, or zero in a free place.
pub(super) struct OpenFiles {
    list: File,
    /// The places that are free, and the first that has never been used.
    free: RefCell<(Vec<u64>, u64)>,
}

impl OpenFiles {
    pub(super) fn create(node_dir: &Path) -> io::Result<OpenFiles> {
        Ok(OpenFiles { list: File::create(node_dir.join(OPEN_FILES))?, free: RefCell::default() })
    }

    /// Returns the file's place.
    pub(super) fn add(&self, ino: Ino) -> io::Result<u64> {
        let (free, unused) = &mut *self.free.borrow_mut();
        let place = free.pop().unwrap_or_else(|| std::mem::replace(unused, *unused + 1));
        self.list.write_all_at(&ino.0.to_ne_bytes(), place * 8).map(|()| place)
    }

    /// The entry stays until its place is used again, which does no harm.
    pub(super) fn remove(&self, place: u64) {
        self.free.borrow_mut().0.push(place);
    }
}

/// Leaves a copy of the connection in the supervisor's socket.
pub(super) fn hand_over(connection: BorrowedFd, node_dir: &Path) -> io::Result<()> {
    let (socket, dir) = (UnixDatagram::unbound()?, File::open(node_dir)?);
    socket.connect(socket_in(&dir))?;
    let rights = [ControlMessage::ScmRights(&[connection.as_raw_fd()])];
    sendmsg::<()>(
        socket.as_raw_fd(),
        &[IoSlice::new(b".")],
        &rights,
        MsgFlags::MSG_DONTWAIT,
        None,
    )?;
    Ok(())
}

/// Takes a descriptor that is waiting in a socket, with a message of one byte.
fn receive_descriptor(socket: BorrowedFd) -> Option<OwnedFd> {
    let (mut byte, mut control) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [io::IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), flags).ok()?;
    let ControlMessageOwned::ScmRights(sent) = message.cmsgs().ok()?.next()? else { return None };
    // SAFETY: the kernel has just made the descriptor for this call.
    sent.first().map(|descriptor| unsafe { OwnedFd::from_raw_fd(*descriptor) })
}

/// A socket's address is too short for some directories' own paths.
fn socket_in(dir: &File) -> String {
    format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd())
}

/// The supervisor's side, for one life of its daemon. The connection ends when this is dropped.
pub(crate) struct Standby {
    socket: UnixDatagram,
    mount: PathBuf,
    node_dir: PathBuf,
}

impl Standby {
    pub(crate) fn listen(mount: &Path, node_dir: &Path) -> io::Result<Standby> {
        let dir = File::open(node_dir)?;
        _ = fs::remove_file(node_dir.join(SOCKET));
        let socket = UnixDatagram::bind(socket_in(&dir))?;
        Ok(Standby { socket, mount: mount.to_owned(), node_dir: node_dir.to_owned() })
    }

    /// Call once the daemon is dead, and before its mount is aborted.
    pub(crate) fn empty_cache(&self) {
        let connection = receive_descriptor(self.socket.as_fd());
        if let Some(Err(error)) = connection.map(|connection| self.drop_pages(connection.into())) {
            tracing::warn!("files that are open through FUSE may show old bytes: {error}");
        }
    }

    /// Dropping a page waits for any request that holds it, so all requests are failed meanwhile.
    fn drop_pages(&self, connection: File) -> io::Result<()> {
        let Ok(files) = fs::read(self.node_dir.join(OPEN_FILES)) else { return Ok(()) };
        fcntl(&connection, F_SETFL(OFlag::O_NONBLOCK))?;
        let connection = Arc::new(connection);
        let notifier = connection.clone();
        let dropping = thread::Builder::new().spawn(move || {
            for ino in files.as_chunks::<8>().0 {
                // From offset 0 to the end. It fails for a file that the kernel has forgotten.
                send(&notifier, FUSE_NOTIFY_INVAL_INODE, 0, &[*ino, [0; 8], [0; 8]].concat());
            }
        })?;
        // Requests are numbered in order, so this one shows how far the daemon's may reach.
        let mount = self.mount.clone();
        thread::Builder::new().spawn(move || _ = nix::sys::statvfs::statvfs(&mount))?;

        let (began, mut request, mut unswept) =
            (Instant::now(), vec![0; 2 * CHUNK_BYTES as usize], None);
        let fail = |number| send(&connection, -libc::ENOTCONN, number, &[]);
        while !dropping.is_finished() {
            if began.elapsed() > EMPTYING_TIME_MAX {
                return Err(io::Error::other("the kernel does not give up their pages"));
            }
            match (&*connection).read(&mut request) {
                Ok(_) => {
                    let number = u64::from_ne_bytes(request.as_chunks().0[1]);
                    fail(number);
                    unswept = unswept.or(Some(number).filter(|number| *number > 0));
                }
                Err(_) => thread::sleep(Duration::from_micros(100)),
            }
            if let Some(end) = &mut unswept {
                let start = end.saturating_sub(REQUESTS_PER_SWEEP).max(1);
                (start..std::mem::replace(end, start)).for_each(fail);
            }
        }
        Ok(())
    }
}

/// A reply, or with the number 0 a notification. The kernel refuses one that it does not expect.
fn send(mut connection: &File, code: i32, number: u64, body: &[u8]) {
    let length = 16 + body.len() as u32;
    let message = [&length.to_ne_bytes()[..], &code.to_ne_bytes(), &number.to_ne_bytes(), body];
    _ = connection.write(&message.concat());
}
