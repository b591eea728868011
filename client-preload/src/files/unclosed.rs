//! Marks the files that this process is writing, so that its daemon can tell which of them a kill
//! has left unfinished. It costs no message; see [`Session::unclosed`].

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, Release};

use mayfly_protocol::Ino;
use mayfly_protocol::session::{Session, UNCLOSED_FILES};

use crate::client::{Client, Link};
use crate::process::fork;

fn mark_of(session: &Session, fd: i32) -> &AtomicU64 {
    &session.unclosed[fd as usize % UNCLOSED_FILES]
}

/// The session, if this process has marked anything in it. A vfork child marks nothing.
fn marked_session() -> Option<&'static Session> {
    let link = Link::current();
    link.has_marked.load(Relaxed).then(|| link.session()).flatten()
}

#[inline]
pub(super) fn mark(client: &Client, fd: i32, ino: Ino) {
    if !fork::is_vfork_child() {
        client.link.has_marked.store(true, Relaxed);
        mark_of(client.session, fd).store(ino.0, Release);
    }
}

pub(crate) fn clear(fd: i32) {
    if let Some(session) = marked_session() {
        mark_of(session, fd).store(0, Release);
    }
}

/// `to` has become a copy of `from`.
pub(crate) fn duplicate(from: i32, to: i32) {
    if let Some(session) = marked_session() {
        mark_of(session, to).store(mark_of(session, from).load(Relaxed), Release);
    }
}

pub(crate) fn note_exit() {
    Link::current().session().inspect(|session| session.exited.store(1, Release));
    if let Some(session) = marked_session() {
        session.unclosed.iter().for_each(|mark| mark.store(0, Release));
    }
}
