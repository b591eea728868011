//! Who a daemon is, over its restarts.

use mayfly_base::{Error, Result};
use rkyv::{Archive, Deserialize, Serialize};

use super::record::{Batch, Record, Table};
use super::store::MetadataStore;

#[derive(Archive, Serialize, Deserialize, Clone, Copy)]
pub struct Identity {
    /// Drawn when the store was created.
    pub store_id: u64,
    /// Counts the daemon's starts, from 1.
    pub incarnation: u32,
}

impl Record for Identity {
    const TABLE: Table = Table::Identity;
}

impl Identity {
    /// Begins the daemon's next incarnation.
    pub fn renew(store: &MetadataStore) -> Result<Identity> {
        let identity = match store.get::<Identity>(0, 0)? {
            Some(old) => Identity { incarnation: old.incarnation + 1, ..old },
            None => Identity { store_id: getrandom::u64().map_err(Error::io)?, incarnation: 1 },
        };
        store.commit(Batch::default().put(0, 0, &identity)).map(|()| identity)
    }

    pub fn is_restart(self) -> bool {
        self.incarnation > 1
    }
}
