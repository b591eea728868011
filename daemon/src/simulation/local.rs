//! The model: a local directory, and what each step of a script does there.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use nix::fcntl::{AT_FDCWD, FallocateFlags, OFlag, RenameFlags, fallocate, renameat2};
use nix::sys::stat::Mode;
use xxhash_rust::xxh3::xxh3_64;

use super::program::{Tree, summary};
use super::script::{Operation, Place, Usage};

pub(super) struct Local {
    pub(super) top: PathBuf,
}

impl Local {
    fn at(&self, path: &str) -> PathBuf {
        self.top.join(path.trim_start_matches('/'))
    }

    /// Every path, each with a leading slash, sorted.
    pub(super) fn paths(&self) -> Vec<(String, fs::Metadata)> {
        let (mut paths, mut unlisted) = (Vec::new(), vec![String::new()]);
        while let Some(directory) = unlisted.pop() {
            for name in self.list(&directory).unwrap() {
                let path = format!("{directory}/{name}");
                let metadata = self.at(&path).symlink_metadata().unwrap();
                unlisted.extend(metadata.is_dir().then(|| path.clone()));
                paths.push((path, metadata));
            }
        }
        paths.sort_by(|one, other| one.0.cmp(&other.0));
        paths
    }

    pub(super) fn path(&self, place: Place) -> String {
        let mut paths = self.paths();
        match place {
            Place::Existing(_) if paths.is_empty() => "/0".into(),
            Place::Existing(pick) => paths.swap_remove(usize::from(pick) % paths.len()).0,
            Place::Inside { directory, name } => {
                paths.retain(|(_, metadata)| !metadata.is_file());
                let parent = paths.get(usize::from(directory) % (paths.len() + 1));
                format!("{}/{name}", parent.map_or("", |(path, _)| path))
            }
        }
    }

    pub(super) fn tree(&self) -> Tree {
        let describe = |(path, metadata): (String, fs::Metadata)| {
            let content = match metadata.file_type() {
                kind if kind.is_file() => fs::read(self.at(&path)).unwrap(),
                kind if kind.is_dir() => Vec::new(),
                _ => self.at(&path).read_link().unwrap().into_os_string().into_vec(),
            };
            (path, (describe(&metadata), xxh3_64(&content)))
        };
        self.paths().into_iter().map(describe).collect()
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let name = |entry: io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
        let mut names: Vec<String> = fs::read_dir(self.at(path))?.flat_map(name).collect();
        names.sort();
        Ok(names)
    }

    pub(super) fn open(&self, path: &str, flags: i32) -> io::Result<File> {
        let flags = OFlag::from_bits_retain(flags) | OFlag::O_RDWR | OFlag::O_CLOEXEC;
        Ok(nix::fcntl::open(&self.at(path), flags, Mode::from_bits_retain(0o600))?.into())
    }

    /// Carries out an operation on names.
    pub(super) fn apply(&self, operation: Operation, paths: &[String]) -> io::Result<Vec<u8>> {
        let path = self.at(&paths[0]);
        match operation {
            Operation::MakeDirectory(_) => {
                nix::unistd::mkdir(&path, Mode::S_IRWXU)?;
            }
            Operation::Symlink(_, target) => symlink(target.to_string(), path)?,
            Operation::Link(..) => fs::hard_link(path, self.at(&paths[1]))?,
            Operation::Rename(_, _, flags) => {
                let flags = RenameFlags::from_bits_retain(flags);
                match renameat2(AT_FDCWD, &path, AT_FDCWD, &self.at(&paths[1]), flags) {
                    // Both errors apply to a file that is to replace the directory it lies in.
                    Err(nix::Error::ENOTEMPTY) if !path.symlink_metadata()?.is_dir() => {
                        Err(nix::Error::EISDIR)
                    }
                    renamed => renamed,
                }?;
            }
            Operation::Unlink(_) => fs::remove_file(path)?,
            Operation::RemoveDirectory(_) => fs::remove_dir(path)?,
            Operation::Stat(_) => return Ok(describe(&path.symlink_metadata()?).into()),
            Operation::List(_) => return Ok(self.list(&paths[0])?.join(" ").into()),
            other => unreachable!("{other:?} is not about names"),
        }
        Ok(Vec::new())
    }
}

fn describe(metadata: &fs::Metadata) -> String {
    summary(metadata.mode(), metadata.nlink(), metadata.len())
}

pub(super) fn read(file: &File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length.min(file.metadata()?.len().saturating_sub(offset)) as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

/// Carries out an operation on an open file. `bytes` are those that it writes.
pub(super) fn apply(file: &File, usage: Usage, bytes: &[u8]) -> io::Result<Vec<u8>> {
    let size = file.metadata()?.len();
    match usage {
        Usage::Write { offset, .. } => file.write_all_at(bytes, offset)?,
        Usage::Append { .. } => {
            file.write_all_at(bytes, size)?;
            return Ok((size + bytes.len() as u64).to_string().into());
        }
        Usage::Read { offset, length }
        | Usage::Copy { offset, length }
        | Usage::Map { offset, length } => return read(file, offset, length),
        Usage::WriteMapped { offset, .. } => file.write_all_at(
            &bytes[..bytes.len().min(size.saturating_sub(offset) as usize)],
            offset,
        )?,
        Usage::Punch { offset, length } => {
            let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            fallocate(file, flags, offset as i64, length as i64)?;
        }
        Usage::Extend { offset, length } => file.set_len(size.max(offset + length))?,
        Usage::Truncate { size } => file.set_len(size)?,
        Usage::Chmod { mode } => file.set_permissions(Permissions::from_mode(mode))?,
        Usage::Stat => return Ok(describe(&file.metadata()?).into()),
        Usage::Commit => {}
    }
    Ok(Vec::new())
}
