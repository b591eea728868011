//! Moves the drafts of a copy that is given up to where a person or a retry finds them.

use mayfly_base::Result;

use super::copy;
use super::steps::take_one_step;
use crate::external::failure;
use crate::paths::join;
use crate::writeback::destination::{Area, Destination};
use crate::writeback::ledger::{Cursor, Ledger, Ready, STEPS, Step};
use crate::writeback::names::WAITING;
use crate::writeback::task::{CopyResult, FileState};

/// Returns how many files now wait. Unless the destination `works`, nothing more is sent to it.
pub(crate) async fn set_drafts_aside(
    ledger: &mut Ledger,
    area: &mut Option<Area>,
    destination: &Destination,
    works: bool,
) -> Result<u64> {
    let (mut steps, mut count, mut failed) = (Cursor::all(&STEPS), 0, None);
    while let Some((path, row)) = ledger.next_step(&mut steps).await? {
        let Some(ready) = row.ready() else { continue };
        let target = join(WAITING, &destination.target(&path));
        let placed = match (&ready.draft.upload, &failed) {
            _ if ready.draft.follows.is_some() => Ok(0),
            // The drafts stay in the area, but no upload outlasts its transfer.
            (None, Some(_)) => continue,
            (None, None) => {
                take_one_step(&destination.top, Step::File(Box::new(ready.clone())), &target)
                    .await
                    .map(|_| 1)
                    .map_err(failure)
            }
            (Some(_), None) if works => upload_again(destination, &path, ready, target).await,
            (Some(_), _) => Ok(0),
        };
        match placed {
            Ok(placed) => count += placed,
            Err(error) => failed = Some(error),
        }
        if ready.draft.path.starts_with(WAITING) {
            ledger.clear_step(&path).await?;
        } else if failed.is_none() || ready.draft.upload.is_some() {
            ledger.reconsider(&path).await?;
        }
        ledger.tables.pause().await;
    }
    copy::remove_spare_drafts(ledger, destination).await?;
    if let Some(error) = failed {
        *area = None;
        return Err(error);
    }
    if let Some(area) = area.take() {
        area.remove().await.map_err(failure)?;
    }
    Ok(count)
}

/// An upload is bound to its final key, so what is to wait under another has to be sent again.
async fn upload_again(
    destination: &Destination,
    path: &[u8],
    ready: &Ready,
    target: Vec<u8>,
) -> Result<u64> {
    let mut task = ready.task.clone();
    task.state = if ready.info.beside { FileState::Accompanying } else { task.state };
    match copy::export(destination, path, target.clone(), &mut task, None, false).await? {
        CopyResult::Drafted(draft, info) => {
            take_one_step(
                &destination.top,
                Step::File(Box::new(Ready { task, draft, info })),
                &target,
            )
            .await
            .map_err(failure)?;
            Ok(1)
        }
        CopyResult::Present(..) => Ok(1),
        CopyResult::Refused(_) => Ok(0),
    }
}
