//! The mirror: a drain's record of what it has saved, kept in a partition with two copies.
//!
//! A node that takes over a drain starts from it. So it follows renames and deletions of the files
//! that its predecessor has saved, and does not take those for somebody else's.

use std::rc::Rc;

use mayfly_base::clock::Stamp;
use mayfly_base::{Result, Wire};
use mayfly_protocol::Partition;
use mayfly_rpc::Rpc;
use mayfly_server::api::{ReadLedger, SaveLedger};
use rkyv::{Archive, Deserialize, Serialize};

use super::attempt::Route;
use super::ledger::Ledger;
use crate::report::Totals;
use crate::writeback::ledger::{Cursor, Have, IMPORTS_SEEN, RESTORED, UNMIRRORED};

/// Its primary leads every drain.
pub(super) const LEADER: Partition = Partition(0);
/// No path is this.
const HEADER_KEY: &[u8] = b"/";

#[derive(Clone, Default, PartialEq, Archive, Serialize, Deserialize)]
pub(super) struct Header {
    /// The tag of each node that has led the drain.
    pub tags: Vec<u64>,
    imports_seen: Stamp,
    pub published: Totals,
}

pub(super) struct Mirror {
    rpc: Rc<Rpc>,
    id: u64,
    tag: u64,
    /// As the partition has it, once that has been read.
    header: Option<Header>,
}

impl Mirror {
    pub(super) fn new(rpc: &Rc<Rpc>, route: &Route, tag: u64) -> Mirror {
        Mirror { rpc: rpc.clone(), id: route.tag(0), tag, header: None }
    }

    /// Fills a new ledger. Returns the header the first time that it succeeds.
    pub(super) async fn restore(&mut self, ledger: &mut Ledger) -> Result<Option<Header>> {
        if self.header.is_some() {
            return Ok(None);
        }
        let (is_new, mut header, mut next) =
            (!ledger.has_any(&RESTORED).await?, Header::default(), Some(0));
        while let Some(cursor) = next {
            let rows;
            (rows, next) = self.rpc.call(LEADER, ReadLedger { id: self.id, cursor }).await?;
            for (path, bytes) in rows {
                if path == HEADER_KEY {
                    header = Header::decode(&bytes)?;
                } else if is_new {
                    let saved = <(Option<Have>, Option<Have>)>::decode(&bytes)?;
                    ledger.update(&path, |row| (row.have, row.beside) = saved).await?;
                    ledger.tables.set(&UNMIRRORED, &path, None);
                }
            }
            ledger.tables.pause().await;
        }
        if is_new {
            ledger.tables.set(&IMPORTS_SEEN, b"", Some(&header.imports_seen));
            ledger.tables.set(&RESTORED, b"", Some(&()));
        }
        Ok(Some(self.header.insert(header).clone()))
    }

    /// Sends what has changed.
    pub(super) async fn save(&mut self, ledger: &mut Ledger, published: Totals) -> Result<()> {
        let (Some(known), id) = (&self.header, self.id) else { return Ok(()) };
        let mut changed = Cursor::all(&UNMIRRORED);
        while let Some(page) = ledger.tables.page(&mut changed).await? {
            let mut rows = Vec::new();
            for (path, ()) in &page {
                let row = Some(ledger.row(path).await?).filter(|row| row.saved().is_some());
                rows.push((path.clone(), row.map(|row| (row.have, row.beside).encode())));
            }
            self.rpc.call(LEADER, SaveLedger { id, rows }).await?;
            page.iter().for_each(|(path, ())| ledger.tables.set(&UNMIRRORED, path, None));
        }
        let mut header = Header { published, ..known.clone() };
        header.tags.extend((!known.tags.contains(&self.tag)).then_some(self.tag));
        if header != *known {
            header.imports_seen = ledger.tables.get(&IMPORTS_SEEN, b"").await?.unwrap_or(0);
            let rows = vec![(HEADER_KEY.into(), Some(header.encode()))];
            self.rpc.call(LEADER, SaveLedger { id, rows }).await?;
            self.header = Some(header);
        }
        Ok(())
    }

    pub(super) fn is_signed(&self) -> bool {
        self.header.as_ref().is_some_and(|header| header.tags.contains(&self.tag))
    }
}
