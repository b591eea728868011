//! Reads a tar or zip archive into a series of events. All of it blocks.

use std::borrow::Cow;
use std::io::{self, Read, Seek};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use mayfly_protocol::limits::{CHUNK_BYTES, PATH_BYTES_MAX};
use tar::EntryType;
use tokio::sync::mpsc::Sender;

use super::pieces::{Pieces, Unreadable};
use crate::paths::components;
use crate::report::{Totals, printable};

const NANOSECONDS: i64 = 1_000_000_000;

pub(super) enum Event {
    /// What all entries add up to, if the archive tells that first.
    Expect(Totals),
    Entry(Entry),
    /// The next bytes of the latest file.
    Bytes(Bytes),
}

pub(super) struct Entry {
    /// With single slashes, and no `.` or `..`.
    pub path: Vec<u8>,
    pub mode: u32,
    pub mtime_ns: i64,
    pub kind: EntryKind,
}

pub(super) enum EntryKind {
    Directory,
    File {
        size: u64,
    },
    Symlink(Vec<u8>),
    /// Another name for the entry at this path.
    HardLink(Vec<u8>),
    Special,
}

/// It ends early, with an error, if nobody takes the events.
pub(super) fn read(mut archive: Pieces, events: &Sender<Event>) -> Result<()> {
    let mut start = Vec::new();
    archive.by_ref().take(6).read_to_end(&mut start)?;
    archive.rewind()?;
    match start[..] {
        [] => bail!("it is empty"),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => read_zip(archive, events),
        [0x1f, 0x8b, ..] => read_tar(flate2::read::MultiGzDecoder::new(archive), events),
        // The second is a frame to skip, with which `pzstd` begins.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            read_tar(zstd::Decoder::new(archive)?, events)
        }
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A'] | [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            bail!("it is compressed with bzip2 or xz, and only gzip and zstd can be read")
        }
        _ => read_tar(archive, events),
    }
}

fn damaged(error: impl Into<io::Error>) -> anyhow::Error {
    let error = error.into();
    match error.get_ref().is_some_and(|inner| inner.is::<Unreadable>()) {
        true => error.into(),
        // The message may quote a header's bytes.
        false => anyhow!(
            "it is damaged, or no tar or zip archive: {}",
            printable(error.to_string().as_bytes())
        ),
    }
}

fn send(events: &Sender<Event>, event: Event) -> Result<()> {
    events.blocking_send(event).ok().context("the transfer was cancelled")
}

/// An entry's path from the top, which it must not leave.
fn path_within(name: &[u8]) -> Result<Vec<u8>> {
    let leaves = name.starts_with(b"/") || components(name).any(|it| it == b"..");
    ensure!(!leaves, "its entry {} would leave the folder", printable(name));
    Ok(components(name).filter(|it| *it != b".").collect::<Vec<_>>().join(&b'/'))
}

/// Sends an entry, and the bytes of a file.
fn send_entry(events: &Sender<Event>, entry: Entry, mut content: impl Read) -> Result<()> {
    let mut left = if let EntryKind::File { size } = entry.kind { size } else { 0 };
    send(events, Event::Entry(entry))?;
    while left > 0 {
        let mut bytes = vec![0; left.min(CHUNK_BYTES) as usize];
        content.read_exact(&mut bytes).map_err(damaged)?;
        left -= bytes.len() as u64;
        send(events, Event::Bytes(bytes.into()))?;
    }
    Ok(())
}

/// Tells whether a reader has run out, which before the mark at a tar's end means that it was cut.
struct Watched<R>(R, bool);

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).inspect(|count| self.1 |= *count == 0 && !into.is_empty())
    }
}

/// The tar crate passes over a pax record with a line break, and takes the header's cut name.
fn has_lost_name(entry: &mut tar::Entry<impl Read>) -> io::Result<bool> {
    const NAME_FIELD_BYTES: usize = 100;
    let header = entry.header();
    let may_be_cut = |whole: Option<Cow<[u8]>>, field| {
        whole.as_ref().is_some_and(|it| it.len() >= NAME_FIELD_BYTES) && whole == field
    };
    let is_suspect = may_be_cut(Some(entry.path_bytes()), Some(header.path_bytes()))
        || may_be_cut(entry.link_name_bytes(), header.link_name_bytes());
    Ok(is_suspect && entry.pax_extensions()?.is_some_and(|mut all| all.any(|it| it.is_err())))
}

fn read_tar(bytes: impl Read, events: &Sender<Event>) -> Result<()> {
    let mut archive = tar::Archive::new(Watched(bytes, false));
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        ensure!(
            !has_lost_name(&mut entry).map_err(damaged)?,
            "it has a long name with a line break in the pax format; make it with `tar --format=gnu`"
        );
        let (header, target) = (entry.header(), || entry.link_name_bytes().unwrap_or_default());
        let kind = match header.entry_type() {
            EntryType::XGlobalHeader => continue,
            EntryType::Directory => EntryKind::Directory,
            EntryType::Regular if entry.path_bytes().ends_with(b"/") => EntryKind::Directory,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                EntryKind::File { size: entry.size() }
            }
            EntryType::Symlink => EntryKind::Symlink(target().into()),
            EntryType::Link => EntryKind::HardLink(path_within(&target())?),
            _ => EntryKind::Special,
        };
        let path = path_within(&entry.path_bytes())?;
        // Its bytes would be a map and the parts that are no holes.
        let is_pax_sparse = components(&path).any(|name| name.starts_with(b"GNUSparseFile."));
        ensure!(
            !is_pax_sparse,
            "it has a sparse file in the pax format; make it with `tar --format=gnu`"
        );
        let mtime_ns = (header.mtime().map_err(damaged)? as i64).saturating_mul(NANOSECONDS);
        let mode = header.mode().map_err(damaged)?;
        send_entry(events, Entry { path, mode, mtime_ns, kind }, entry)?;
    }
    let Watched(mut rest, has_run_out) = archive.into_inner();
    ensure!(!has_run_out, "it is damaged: its end is missing");
    // A compressor's checksum comes last.
    io::copy(&mut rest, &mut io::sink()).map(drop).map_err(damaged)
}

fn read_zip(bytes: Pieces, events: &Sender<Event>) -> Result<()> {
    let mut archive = zip::ZipArchive::new(bytes).map_err(damaged)?;
    for name in archive.file_names() {
        path_within(name.map_err(damaged)?.as_bytes())?;
    }
    if let Some(bytes) = archive.decompressed_size() {
        let bytes = bytes.try_into().unwrap_or(u64::MAX);
        send(events, Event::Expect(Totals { files: archive.len() as u64, bytes }))?;
    }
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(|error| match error {
            zip::result::ZipError::Io(_) | zip::result::ZipError::InvalidArchive(_) => {
                damaged(error)
            }
            unsupported => unsupported.into(),
        })?;
        let (kind, mode) = if entry.is_dir() {
            (EntryKind::Directory, 0o755)
        } else if entry.is_symlink() {
            let mut target = Vec::new();
            entry
                .by_ref()
                .take(PATH_BYTES_MAX as u64 + 1)
                .read_to_end(&mut target)
                .map_err(damaged)?;
            (EntryKind::Symlink(target), 0o777)
        } else {
            (EntryKind::File { size: entry.size() }, 0o644)
        };
        let mode = entry.unix_mode().filter(|mode| mode & 0o777 != 0).unwrap_or(mode);
        let (path, mtime_ns) = (
            path_within(entry.name().map_err(damaged)?.as_bytes())?,
            zip_time(&entry) * NANOSECONDS,
        );
        send_entry(events, Entry { path, mode, mtime_ns, kind }, &mut entry)?;
        // The checksum is compared when the end is read.
        ensure!(
            entry.read(&mut [0]).map_err(damaged)? == 0,
            "it is damaged: an entry is longer than it says"
        );
    }
    Ok(())
}

/// In seconds. The older of a zip's two times has no zone, and is taken for UTC.
fn zip_time(entry: &zip::read::ZipFile<Pieces>) -> i64 {
    let exact = entry.extra_data_fields().find_map(|field| match field {
        zip::ExtraField::ExtendedTimestamp(times) => times.mod_time().map(i64::from),
        _ => None,
    });
    let zoneless = || {
        let time = entry.last_modified()?;
        let day = chrono::NaiveDate::from_ymd_opt(
            time.year().into(),
            time.month().into(),
            time.day().into(),
        )?;
        Some(
            day.and_hms_opt(time.hour().into(), time.minute().into(), time.second().into())?
                .and_utc()
                .timestamp(),
        )
    };
    exact.or_else(zoneless).unwrap_or(0)
}
