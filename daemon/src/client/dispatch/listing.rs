//! Listings, as the records that `getdents64` gives.

use mayfly_base::{Result, ensure};
use mayfly_cluster::FIRST_NAME_HASH;
use mayfly_protocol::message::Reply;
use mayfly_protocol::session::SLOT_DATA_BYTES;
use mayfly_protocol::{Errno, Ino};
use mayfly_server::api::Listed;

use super::serving::Serving;

/// The fixed part of a `linux_dirent64`.
const DIRENT_HEADER_BYTES: usize = 19;
/// About the size of one with a short name.
const DIRENT_BYTES_TYPICAL: usize = 32;
/// The cursor after a listing's last name: one that no hash reaches.
const LISTING_END: u64 = i64::MAX as u64 - 1;

impl Serving<'_> {
    pub(super) async fn list(
        &self,
        directory: Ino,
        mut cursor: u64,
        capacity: usize,
    ) -> Result<Reply> {
        let capacity = capacity.min(SLOT_DATA_BYTES);
        let mut entries = Vec::new();
        let mut ended = true;
        if cursor < LISTING_END {
            let page = self
                .vfs
                .listings
                .list_some(directory, cursor, (capacity / DIRENT_BYTES_TYPICAL) as u32)
                .await?;
            if cursor < FIRST_NAME_HASH {
                let dots =
                    [(&b"."[..], directory), (b"..", self.vfs.names.parent_of(directory).await?)];
                let dots = (1..).zip(dots).map(|(cursor, (name, ino))| Listed {
                    name: name.to_vec(),
                    ino,
                    mode: libc::S_IFDIR,
                    cursor,
                });
                entries.extend(dots.skip(cursor as usize));
            }
            entries.extend(page.entries);
            ended = page.next.is_none();
        }
        let mut records = Vec::new();
        for entry in &entries {
            let (start, length) =
                (records.len(), (DIRENT_HEADER_BYTES + entry.name.len() + 1).next_multiple_of(8));
            if start + length > capacity {
                ensure(start > 0, Errno::EINVAL)?;
                ended = false;
                break;
            }
            records.extend(entry.ino.0.to_ne_bytes());
            records.extend(entry.cursor.to_ne_bytes());
            records.extend((length as u16).to_ne_bytes());
            records.push((entry.mode >> 12) as u8);
            records.extend(&entry.name);
            records.resize(start + length, 0);
            cursor = entry.cursor;
        }
        Ok(Reply::Listed {
            records: self.call.span(&records)?,
            cursor: if ended { LISTING_END } else { cursor },
        })
    }
}
