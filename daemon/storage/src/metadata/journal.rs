//! The journal: every batch since the last checkpoint, appended with one `write` and no fsync.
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
const RESERVE_BYTES: u64 = 128 << 10;

pub(super) struct Journal {
    dir: PathBuf,
    generation: u64,
    file: File,
    length: u64,
    reserved_length: u64,
    frame: Vec<u8>,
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
        let (dir, frame) = (dir.to_owned(), Vec::new());
        Ok((Journal { dir, generation, file, length, reserved_length: 0, frame }, changes))
    }

    pub(super) fn length(&self) -> u64 {
        self.length
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation
    }

    pub(super) fn append(&mut self, changes: &[Change]) -> io::Result<()> {
        self.frame.clear();
        encode(changes, &mut self.frame);
        self.keep_reserve();
        let written = self.file.write_all_at(&self.frame, self.length);
        match written {
            Ok(()) => self.length += self.frame.len() as u64,
            Err(_) => {
                self.reserved_length = 0;
                self.file.set_len(self.length)?;
            }
        }
        written
    }

    /// Tops up the reserve. Returns false if the disk has no space for that.
    pub(super) fn keep_reserve(&mut self) -> bool {
        if self.reserved_length >= self.length + RESERVE_BYTES {
            return true;
        }
        let (flags, bytes) = (FallocateFlags::FALLOC_FL_KEEP_SIZE, 2 * RESERVE_BYTES);
        match fallocate(&self.file, flags, self.length as i64, bytes as i64) {
            Err(nix::Error::ENOSPC | nix::Error::EDQUOT) => return false,
            // Some file systems cannot set space aside.
            Ok(()) | Err(_) => self.reserved_length = self.length + bytes,
        }
        true
    }

    /// Goes on in a new file.
    pub(super) fn begin_next(&mut self) -> io::Result<()> {
        let path = path(&self.dir, self.generation + 1);
        let file = File::create(&path)?;
        file.write_all_at(MAGIC, 0).inspect_err(|_| _ = fs::remove_file(&path))?;
        (self.generation, self.file, self.length) = (self.generation + 1, file, MAGIC.len() as u64);
        self.reserved_length = 0;
        Ok(())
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

fn encode(changes: &[Change], bytes: &mut Vec<u8>) {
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
