//! What write-back does to the names of a POSIX destination. Every call here blocks, and takes
//! paths from the destination's top.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, fchown};
use xattr::FileExt;

use mayfly_base::io::read_up_to;
use mayfly_protocol::Kind;
use nix::fcntl::OFlag;

use super::draft;
use crate::external::{DirEntry, PosixDir, Stat, changed};
use crate::paths::{components, join, split};
use crate::writeback::task::FileId;

/// Before the umask, for a directory whose own mode comes later or does not matter.
const DIR_MODE: u32 = 0o777;
const PAGE_NAMES: usize = 1024;

/// Whether something of another kind has the name, or that of a directory above it.
pub(crate) fn is_obstacle(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotADirectory | ErrorKind::IsADirectory)
}

/// Whether no later try can give the destination that name.
pub(crate) fn is_refusal(error: &io::Error) -> bool {
    is_obstacle(error)
        || error.kind() == ErrorKind::InvalidFilename
        || matches!(error.raw_os_error(), Some(libc::EILSEQ | libc::EINVAL))
}

pub(crate) fn stat(top: &PosixDir, path: &[u8]) -> io::Result<Option<Stat>> {
    let (dir, name) = split(path);
    match top.descend(dir).and_then(|dir| dir.stat(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound || is_obstacle(&error) => Ok(None),
        found => found,
    }
}

fn has_file_id(top: &PosixDir, path: &[u8], file_id: FileId) -> io::Result<bool> {
    Ok(stat(top, path)?.is_some_and(|stat| FileId::of(&stat) == file_id))
}

/// What a file would replace at `path`. It fails if the file can never have that name.
pub(crate) fn look(top: &PosixDir, path: &[u8], is_link: bool) -> io::Result<Option<Stat>> {
    let (above, name) = split(path);
    let mut dir = top.clone();
    for step in components(above) {
        match dir.descend(step) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                components(path).try_for_each(|name| dir.stat(name).map(drop))?;
                return Ok(None);
            }
            below => dir = below?,
        }
    }
    let found = dir.stat(name)?;
    match found.as_ref().map(Stat::kind) {
        Some(Kind::Directory) => return Err(nix::Error::EISDIR.into()),
        Some(Kind::Symlink) if !is_link && dir.leads_to_directory(name) => {
            let reason = "the destination has a link to a folder under that name";
            return Err(io::Error::new(ErrorKind::IsADirectory, reason));
        }
        _ => {}
    }
    Ok(found)
}

/// Fails now if `path` could not be made later. `reopens`: its directory may be read-only until
/// then.
pub(crate) fn check_writable(top: &PosixDir, path: &[u8], reopens: bool) -> io::Result<()> {
    let mut dir = top.clone();
    for name in components(split(path).0) {
        let Ok(below) = dir.descend(name) else { break };
        dir = below;
    }
    match dir.check_writable() {
        Err(error) if reopens && error.kind() == ErrorKind::PermissionDenied => Ok(()),
        checked => checked,
    }
}

pub(crate) fn make_dirs(top: &PosixDir, path: &[u8]) -> io::Result<PosixDir> {
    match top.descend(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            components(path).try_fold(top.clone(), |dir, name| dir.make_directory(name, DIR_MODE))
        }
        dir => dir,
    }
}

/// Makes the directory of a draft, in an area that exists. Returns whether the draft does.
pub(crate) fn prepare_draft(top: &PosixDir, draft: &[u8]) -> io::Result<bool> {
    let (dir, name) = split(draft);
    let (area, dir) = split(dir);
    Ok(top.descend(area)?.make_directory(dir, DIR_MODE)?.stat(name)?.is_some())
}

pub(crate) fn remove_draft(top: &PosixDir, draft: &[u8]) -> io::Result<()> {
    top.descend(split(draft).0)?.remove(split(draft).1, false)
}

/// Removes a file, and the directories above it that this leaves empty.
pub(crate) fn remove_with_dirs(top: &PosixDir, mut path: &[u8]) -> io::Result<()> {
    remove_draft(top, path)?;
    while let (dir @ [_, ..], _) = split(path) {
        top.descend(split(dir).0)?.remove(split(dir).1, true)?;
        path = dir;
    }
    Ok(())
}

/// Makes a draft of the file at `from`, if that is still the one with `file_id` and can be linked.
pub(crate) fn link_draft(top: &PosixDir, from: &[u8], file_id: FileId, draft: &[u8]) -> bool {
    let link = || {
        if prepare_draft(top, draft)? {
            return Ok(());
        }
        let ((old_dir, old), (dir, name)) = (split(from), split(draft));
        // The link is checked, since the old name could change hands after a check of its own.
        draft::replace(&top.descend(dir)?, name, |dir, hidden| {
            top.descend(old_dir)?.link(old, dir, hidden)?;
            if has_file_id(dir, hidden, file_id)? { Ok(()) } else { Err(changed()) }
        })
    };
    link().is_ok()
}

/// Gives `to` a hard link to a file, or failing that a copy.
fn duplicate(from: &PosixDir, name: &[u8], to: &PosixDir, new_name: &[u8]) -> io::Result<()> {
    let Err(refusal) = from.link(name, to, new_name) else { return Ok(()) };
    let stat = from.stat(name)?.ok_or(ErrorKind::NotFound)?;
    match stat.kind() {
        Kind::Symlink => to.symlink(new_name, &from.read_link(name)?, stat.mtime_ns),
        Kind::File => {
            let mut copy = to.create(new_name)?;
            io::copy(&mut from.open_file(name, OFlag::O_RDONLY)?, &mut copy)?;
            PosixDir::set_mode_and_time(&copy, stat.mode, stat.mtime_ns)?;
            copy.sync_all()
        }
        _ => Err(refusal),
    }
}

/// Gives the file at `path` a second name in its directory.
pub(crate) fn add_name(top: &PosixDir, path: &[u8], new_name: &[u8]) -> io::Result<()> {
    let (dir, name) = split(path);
    let dir = top.descend(dir)?;
    draft::replace(&dir, new_name, |dir, hidden| duplicate(dir, name, dir, hidden))?;
    dir.sync()
}

/// For two files, or two links, of the same size.
pub(crate) fn have_same_bytes(top: &PosixDir, one: &[u8], other: &[u8]) -> io::Result<bool> {
    const STEP_BYTES: usize = 1 << 20;
    let [one, other] = [one, other].map(split);
    let (one_dir, other_dir) = (top.descend(one.0)?, top.descend(other.0)?);
    if let Ok(target) = one_dir.read_link(one.1) {
        return Ok(other_dir.read_link(other.1)? == target);
    }
    let one = one_dir.open_file(one.1, OFlag::O_RDONLY)?;
    let other = other_dir.open_file(other.1, OFlag::O_RDONLY)?;
    for offset in (0..one.metadata()?.len()).step_by(STEP_BYTES) {
        if read_up_to(&one, offset, STEP_BYTES)? != read_up_to(&other, offset, STEP_BYTES)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Lets names be added to a directory and removed from it. The last copy sets its mode again.
pub(crate) fn open_up_if_closed(top: &PosixDir, path: &[u8]) -> io::Result<()> {
    let dir = top.descend(path)?;
    dir.check_writable().or_else(|_| dir.open_up())
}

/// Gives a draft the group, the ACL and the extended attributes of the file that it is to replace.
pub(crate) fn inherit(top: &PosixDir, draft: &[u8], path: &[u8]) -> io::Result<()> {
    let open = |path| top.descend(split(path).0)?.open_file(split(path).1, OFlag::O_RDONLY);
    let (old, new) = (open(path)?, open(draft)?);
    let permissions = new.metadata()?.permissions();
    // As after any write, the user may not be allowed to keep some of these.
    _ = fchown(&new, None, Some(old.metadata()?.gid()));
    for name in old.list_xattr()?.filter(|name| name != "security.capability") {
        _ = old.get_xattr(&name).and_then(|value| new.set_xattr(&name, &value.unwrap_or_default()));
    }
    // The job's mode sets the ACL's mask.
    new.set_permissions(permissions)
}

/// Gives a draft its name. A `shared` one stays where it is too. `NotFound` if it is gone.
pub(crate) fn place(top: &PosixDir, draft: &[u8], shared: bool, path: &[u8]) -> io::Result<FileId> {
    let ((area, old), (dir, name)) = (split(draft), split(path));
    let area = top.descend(area)?;
    let mut file_id = FileId::of(&area.stat(old)?.ok_or(ErrorKind::NotFound)?);
    let dir = make_dirs(top, dir)?;
    // A rename between two links of one file would leave both.
    if has_file_id(&dir, name, file_id)? {
        return Ok(file_id);
    }
    if !shared {
        match area.rename(old, &dir, name) {
            // Another file system or project is mounted below the top.
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
            renamed => return renamed.map(|()| file_id),
        }
    }
    draft::replace(&dir, name, |dir, hidden| {
        duplicate(&area, old, dir, hidden)?;
        file_id = FileId::of(&dir.stat(hidden)?.ok_or(ErrorKind::NotFound)?);
        Ok(())
    })?;
    Ok(file_id)
}

/// Appends a draft to the file that has `file_id`. `NotFound` if either is gone.
pub(crate) fn append(
    top: &PosixDir,
    draft: &[u8],
    path: &[u8],
    file_id: FileId,
) -> io::Result<FileId> {
    let open = |path: &[u8], flags| top.descend(split(path).0)?.open_file(split(path).1, flags);
    let (mut tail, mut file) = (open(draft, OFlag::O_RDONLY)?, open(path, OFlag::O_WRONLY)?);
    let (found, new) = (file.metadata()?, stat(top, draft)?.ok_or(ErrorKind::NotFound)?);
    if (found.len(), found.ino(), found.nlink()) != (file_id.size, file_id.inode, 1) {
        return Err(ErrorKind::NotFound.into());
    }
    file.seek(SeekFrom::Start(file_id.size))?;
    if let Err(error) = io::copy(&mut tail, &mut file).and_then(|_| file.sync_data()) {
        _ = file
            .set_len(file_id.size)
            .and_then(|()| PosixDir::set_mode_and_time(&file, new.mode, file_id.mtime_ns));
        return Err(error);
    }
    PosixDir::set_mode_and_time(&file, new.mode, new.mtime_ns)?;
    Ok(FileId::of(&stat(top, path)?.ok_or(ErrorKind::NotFound)?))
}

/// Removes a file if it still has `file_id`, or without one a directory if it is empty.
pub(crate) fn remove(top: &PosixDir, path: &[u8], file_id: Option<FileId>) -> io::Result<()> {
    let is_ours =
        |stat: Stat| file_id.map_or(stat.kind() == Kind::Directory, |it| FileId::of(&stat) == it);
    if !stat(top, path)?.is_some_and(is_ours) {
        return Ok(());
    }
    let (dir, name) = split(path);
    match top.descend(dir)?.remove(name, file_id.is_none()) {
        Err(error)
            if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) =>
        {
            Ok(())
        }
        removed => removed,
    }
}

/// Calls `visit` for each name in a directory, and stops at its first error.
pub(super) fn each_name(
    dir: &PosixDir,
    mut visit: impl FnMut(DirEntry) -> io::Result<()>,
) -> io::Result<()> {
    let mut names = dir.names()?;
    loop {
        let page = names.next_page(PAGE_NAMES)?;
        if page.is_empty() {
            return Ok(());
        }
        page.into_iter().try_for_each(&mut visit)?;
    }
}

/// Files with their ids, and directories, by path.
pub(crate) type Known = HashMap<Vec<u8>, Option<FileId>>;

fn is_known(known: &Known, dir: &PosixDir, path: &[u8], listed: &DirEntry) -> io::Result<bool> {
    match (known.get(path), Kind::of(listed.mode) == Kind::Directory) {
        (Some(None), true) => Ok(true),
        (Some(Some(file_id)), false) => has_file_id(dir, &listed.name, *file_id),
        _ => Ok(false),
    }
}

/// Moves a directory to `trash` in one step. It fails if the directory holds anything that is not
/// known.
pub(crate) fn discard(top: &PosixDir, path: &[u8], known: &Known, trash: &[u8]) -> io::Result<()> {
    fn check(dir: &PosixDir, path: &[u8], known: &Known) -> io::Result<()> {
        each_name(dir, |listed| {
            let path = join(path, &listed.name);
            match is_known(known, dir, &path, &listed)? {
                false => Err(ErrorKind::DirectoryNotEmpty.into()),
                true if known[&path].is_none() => check(&dir.descend(&listed.name)?, &path, known),
                true => Ok(()),
            }
        })
    }
    check(&top.descend(path)?, path, known)?;
    rename(top, path, trash)
}

fn rename(top: &PosixDir, from: &[u8], to: &[u8]) -> io::Result<()> {
    let ((from_dir, from), (to_dir, to)) = (split(from), split(to));
    top.descend(from_dir)?.rename(from, &make_dirs(top, to_dir)?, to)
}

/// Gives the directory `built` the name `path` in one step. If a directory has that name, all that
/// is in it stays, unless `built` has the same name or it is in `dropped`.
pub(crate) fn swap(top: &PosixDir, built: &[u8], path: &[u8], dropped: &Known) -> io::Result<()> {
    match rename(top, built, path) {
        Err(error)
            if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) => {}
        renamed => return renamed,
    }
    let (old, new) = (top.descend(path)?, top.descend(built)?);
    carry_over(&old, &new, path, dropped)?;
    let ((area, built_name), (dir, name)) = (split(built), split(path));
    if top.descend(area)?.exchange(built_name, &top.descend(dir)?, name).is_err() {
        // Lustre and NFS have no exchange. A crash between these leaves the old one under another name.
        let aside = [path, b".replaced"].concat();
        rename(top, path, &aside)?;
        rename(top, built, path).inspect_err(|_| _ = rename(top, &aside, path))?;
        rename(top, &aside, built)?;
    }
    // Somebody else may have added to the old one meanwhile.
    carry_over(&old, &new, path, dropped)
}

fn carry_over(old: &PosixDir, new: &PosixDir, path: &[u8], dropped: &Known) -> io::Result<()> {
    each_name(old, |listed| {
        let (name, path) = (&listed.name[..], join(path, &listed.name));
        let is_dropped = is_known(dropped, old, &path, &listed)?;
        let successor = new.stat(name)?.map(|stat| stat.kind() == Kind::Directory);
        match (Kind::of(listed.mode) == Kind::Directory, successor) {
            (false, None) if !is_dropped => duplicate(old, name, new, name),
            (false, None | Some(false)) => Ok(()),
            (true, None | Some(true)) => {
                let stat = old.stat(name)?.ok_or(ErrorKind::NotFound)?;
                let copy = new.make_directory(name, stat.mode)?;
                carry_over(&old.descend(name)?, &copy, &path, dropped)?;
                match successor {
                    None if is_dropped => remove(new, name, None),
                    None => copy.finish(stat.mode, stat.mtime_ns),
                    Some(_) => Ok(()),
                }
            }
            _ => Err(nix::Error::EISDIR.into()),
        }
    })?;
    new.sync()
}

/// Removes a name and all below it, whatever the modes say.
pub(crate) fn remove_tree(dir: &PosixDir, name: &[u8]) -> io::Result<()> {
    let Some(stat) = dir.stat(name)? else { return Ok(()) };
    if stat.kind() != Kind::Directory {
        return dir.remove(name, false);
    }
    let is_open = stat.mode & libc::S_IRWXU == libc::S_IRWXU;
    let inner = if is_open { dir.descend(name)? } else { dir.make_directory(name, stat.mode)? };
    each_name(&inner, |listed| match Kind::of(listed.mode) {
        Kind::Directory => remove_tree(&inner, &listed.name),
        _ => inner.remove(&listed.name, false),
    })?;
    dir.remove(name, true)
}
