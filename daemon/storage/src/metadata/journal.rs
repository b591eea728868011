//! The journal: every batch since the last checkpoint, appended with no fsync.
//!
//! A file is [`MAGIC`] and then frames: a length (4 bytes), its complement (4), an xxh3 checksum
//! (8) and changes. A change is a key, a length (4; all ones deletes) and a value. A kill can cut
//! the last frame short, and that batch was never acknowledged. Any other damage stops recovery.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};
use xxhash_rust::xxh3::xxh3_64;

use super::record::{Change, Key};
use mayfly_base::{Error, Result};

/// Ends in the format's version.
const MAGIC: &[u8] = b"mayfly journal 3\n";
const HEADER_BYTES: usize = 16;
const DELETED: u32 = u32::MAX;
/// Space past the end of the file is set aside, so that a full disk still takes deletions.
pub(super) const RESERVE_BYTES: u64 = 128 << 10;
const BLOCK_BYTES: u64 = 4096;

pub(super) struct Journal {
    dir: PathBuf,
    file: File,
    extent: Extent,
}

/// How far the newest file goes.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    pub(super) generation: u64,
    pub(super) length: u64,
    /// The disk has set space aside up to here.
    pub(super) reserved_length: u64,
    /// It had none for a whole reserve.
    pub(super) is_short: bool,
}

impl Journal {
    /// Opens the newest journal for appending, and returns the batches of all of them.
    pub(super) fn open(dir: &Path) -> Result<(Journal, Vec<Vec<Change>>)> {
        let mut changes = Vec::new();
        let (mut generation, mut length) = (0, 0);
        for found in generations(dir)? {
            let path = path(dir, found);
            let whole = replay(&fs::read(&path)?, &mut changes);
            length = whole.ok_or_else(|| Error::io(format!("{} is damaged", path.display())))?;
            generation = found;
        }
        let file =
            File::options().write(true).create(true).truncate(false).open(path(dir, generation))?;
        file.write_all_at(MAGIC, 0)?;
        let length = length.max(MAGIC.len()) as u64;
        file.set_len(length)?;
        let extent = Extent { generation, length, ..Extent::default() };
        Ok((Journal { dir: dir.to_owned(), file, extent }, changes))
    }

    pub(super) fn extent(&self) -> Extent {
        self.extent
    }

    /// Appends what [`encode`] has made.
    pub(super) fn append(&mut self, frames: &[u8]) -> io::Result<()> {
        let written = self.file.write_all_at(frames, self.extent.length);
        match written {
            Ok(()) => self.extent.length += frames.len() as u64,
            Err(_) => {
                self.extent.reserved_length = 0;
                self.file.set_len(self.extent.length)?;
            }
        }
        self.keep_reserve();
        written
    }

    fn keep_reserve(&mut self) {
        let Extent { length, reserved_length, is_short, .. } = &mut self.extent;
        if *reserved_length >= *length + RESERVE_BYTES {
            return;
        }
        let (flags, bytes) = (FallocateFlags::FALLOC_FL_KEEP_SIZE, 2 * RESERVE_BYTES);
        // Some file systems cannot set space aside, and fail otherwise.
        let reserved = fallocate(&self.file, flags, *length as i64, bytes as i64);
        *is_short = matches!(reserved, Err(nix::Error::ENOSPC | nix::Error::EDQUOT));
        *reserved_length = match is_short {
            true => length.next_multiple_of(BLOCK_BYTES).max(*reserved_length),
            false => *length + bytes,
        };
    }

    /// Goes on in a new file.
    pub(super) fn begin_next(&mut self) -> io::Result<Extent> {
        let generation = self.extent.generation + 1;
        let path = path(&self.dir, generation);
        let file = File::create(&path)?;
        file.write_all_at(MAGIC, 0).inspect_err(|_| _ = fs::remove_file(&path))?;
        let length = MAGIC.len() as u64;
        (self.file, self.extent) = (file, Extent { generation, length, ..Extent::default() });
        self.keep_reserve();
        Ok(self.extent)
    }
}

/// The journals in `dir`, oldest first.
pub(super) fn generations(dir: &Path) -> io::Result<Vec<u64>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir)? {
        found.extend(
            entry?
                .file_name()
                .to_str()
                .and_then(|name| name.strip_prefix("journal.")?.parse::<u64>().ok()),
        );
    }
    found.sort_unstable();
    Ok(found)
}

pub(super) fn delete_before(dir: &Path, generation: u64) -> io::Result<()> {
    let older = generations(dir)?.into_iter().filter(|found| *found < generation);
    older.map(|found| path(dir, found)).try_for_each(fs::remove_file)
}

fn path(dir: &Path, generation: u64) -> PathBuf {
    dir.join(format!("journal.{generation}"))
}

pub(super) fn frame_bytes(changes: &[Change]) -> u64 {
    let bytes = |(_, value): &Change| Key::BYTES + 4 + value.as_ref().map_or(0, Vec::len);
    (HEADER_BYTES + changes.iter().map(bytes).sum::<usize>()) as u64
}

pub(super) fn encode(changes: &[Change], bytes: &mut Vec<u8>) {
    let start = bytes.len();
    bytes.extend([0; HEADER_BYTES]);
    for (key, value) in changes {
        bytes.extend(key.to_bytes());
        bytes.extend(value.as_ref().map_or(DELETED, |value| value.len() as u32).to_le_bytes());
        bytes.extend_from_slice(value.as_deref().unwrap_or_default());
    }
    let (header, body) = bytes[start..].split_at_mut(HEADER_BYTES);
    header[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    header[4..8].copy_from_slice(&(!(body.len() as u32)).to_le_bytes());
    header[8..].copy_from_slice(&xxh3_64(body).to_le_bytes());
}

/// Collects a journal's batches. Returns the length of its whole frames, or `None` for damage.
fn replay(bytes: &[u8], batches: &mut Vec<Vec<Change>>) -> Option<usize> {
    let Some(mut rest) = bytes.strip_prefix(MAGIC) else {
        return MAGIC.starts_with(bytes).then_some(0);
    };
    while let Some((&[a, b, c, d, e, f, g, h, sum @ ..], tail)) =
        rest.split_first_chunk::<HEADER_BYTES>()
    {
        // A damaged length must not pass for a frame that was cut short.
        if [a, b, c, d] != [!e, !f, !g, !h] {
            return None;
        }
        let Some((mut body, tail)) =
            tail.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize)
        else {
            break;
        };
        if xxh3_64(body) != u64::from_le_bytes(sum) {
            return None;
        }
        let mut changes = Vec::new();
        while let Some((key, after_key)) = body.split_first_chunk() {
            let (length, after_length) = after_key.split_first_chunk()?;
            let length = Some(u32::from_le_bytes(*length)).filter(|length| *length != DELETED);
            let (value, after_value) =
                after_length.split_at_checked(length.unwrap_or(0) as usize)?;
            changes.push((Key::from_bytes(*key), length.map(|_| value.to_vec())));
            body = after_value;
        }
        batches.push(changes);
        rest = tail;
    }
    Some(bytes.len() - rest.len())
}
