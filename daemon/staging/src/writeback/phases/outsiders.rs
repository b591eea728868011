//! Keeps what others have written at a buffer's source, where the job has changed the same name.
//!
//! The job's file gets the name, since the job resumes from it. The other one gets a second name
//! first, so a writer that still has it open goes on there.

use std::io;

use futures::{StreamExt, stream};
use mayfly_protocol::Kind;

use crate::external::{Dir, Stat};
use crate::paths::split;
use crate::report::printable;
use crate::writeback::attempt::AttemptError;
use crate::writeback::destination::{posix, stat_file};
use crate::writeback::ledger::{
    CONFLICTS, Cursor, Have, Ledger, Ready, Row, STEPS, Step, path_of_step,
};
use crate::writeback::names::conflict_names;
use crate::writeback::task::FileId;

const LOOKS_AT_ONCE: usize = 32;

/// Comes just before the steps are taken.
pub(crate) async fn keep_outsiders_files(
    ledger: &mut Ledger,
    top: &Dir,
) -> Result<(), AttemptError> {
    let mut steps = Cursor::all(&STEPS);
    while let Some(page) = ledger.tables.page(&mut steps).await? {
        let mut looks = Vec::new();
        for path in page.iter().map(|(key, ())| path_of_step(key)).filter(|it| !it.is_empty()) {
            let row = ledger.row(path).await?;
            looks.push(async move { (path, look(top, path, &row).await) });
        }
        for (path, conflict) in
            stream::iter(looks).buffer_unordered(LOOKS_AT_ONCE).collect::<Vec<_>>().await
        {
            if let Some(fate) = conflict.map_err(|error| ledger.error_at(path, error))? {
                let reason = format!("somebody else has changed it too; {fate}");
                tracing::warn!(path = printable(path), reason, "conflict");
                ledger.tables.set(&CONFLICTS, path, Some(&reason));
            }
        }
    }
    Ok(())
}

/// What becomes of somebody else's file at `path`, if the row's step meets one.
async fn look(top: &Dir, path: &[u8], row: &Row) -> io::Result<Option<String>> {
    if let Dir::Posix(top) = top {
        // The job could make this change, so it has opened the directory up itself.
        _ = top.with(split(path).0, posix::open_up_if_closed).await;
    }
    let known = row.have.as_ref().and_then(Have::id_of_file);
    let ready = match row.step() {
        Some(Step::File(ready)) if !ready.info.beside && ready.draft.follows.is_none() => {
            Some(ready)
        }
        Some(Step::Remove) if known.is_some() => None,
        _ => return Ok(None),
    };
    let there = match stat_file(top, path).await {
        // The step itself reports such a name.
        Err(error) if posix::is_refusal(&error) => None,
        there => there?,
    };
    let is_foreign = |it: &Stat| it.kind() != Kind::Directory && Some(FileId::of(it)) != known;
    let Some(there) = there.filter(is_foreign) else { return Ok(None) };
    match ready {
        None => Ok(Some("the job has removed its own version, and theirs stays".into())),
        Some(ready) if is_same(top, path, &there, ready).await => Ok(None),
        Some(_) => {
            let aside = set_aside(top, path, &there).await?;
            Ok(Some(format!("their version is kept as {}", printable(split(&aside).1))))
        }
    }
}

/// Whether the file is the job's own, from an attempt that was cut off, or has the same bytes.
async fn is_same(top: &Dir, path: &[u8], there: &Stat, ready: &Ready) -> bool {
    let draft = ready.draft.path.clone();
    match top {
        _ if there.size != ready.info.size => false,
        Dir::Posix(top) => {
            let compare = move |top: &_, path: &[u8]| posix::have_same_bytes(top, path, &draft);
            top.with(path, compare).await.unwrap_or(false)
        }
        Dir::S3(..) => there.size == 0 || there.mtime_ns == ready.info.mtime_ns,
    }
}

/// Gives the file a second name, unless an earlier attempt has. Returns that.
async fn set_aside(top: &Dir, path: &[u8], there: &Stat) -> io::Result<Vec<u8>> {
    for aside in conflict_names(path) {
        match (stat_file(top, &aside).await?, top) {
            (Some(other), _) if (other.size, other.mtime_ns) != (there.size, there.mtime_ns) => {
                continue;
            }
            (Some(_), _) => {}
            (None, Dir::Posix(top)) => {
                let new = split(&aside).1.to_vec();
                top.with(path, move |top, path| posix::add_name(top, path, &new)).await?
            }
            (None, Dir::S3(bucket, _)) => bucket.copy(path, &aside).await?,
        }
        return Ok(aside);
    }
    unreachable!("the names never end")
}
