//! What write-back does to the names of a POSIX destination. Every call here blocks, and takes
//! paths from the destination's top.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;

use mayfly_protocol::Kind;
use nix::fcntl::OFlag;

use super::ledger::Mark;
use crate::staging::outside::{self, Directory, Listed, Stat, components, join, split};

/// Before the umask, for a folder whose own mode comes later or does not matter.
const FOLDER_MODE: u32 = 0o777;
const PAGE_NAMES: usize = 1024;

/// Whether something of another kind has the name, or that of a folder above it.
pub(super) fn is_obstacle(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotADirectory | ErrorKind::IsADirectory)
}

/// Whether no later try can give the destination that name.
pub(super) fn is_refusal(error: &io::Error) -> bool {
    is_obstacle(error)
        || error.kind() == ErrorKind::InvalidFilename
        || matches!(error.raw_os_error(), Some(libc::EILSEQ | libc::EINVAL))
}

pub(super) fn stat(top: &Directory, path: &[u8]) -> io::Result<Option<Stat>> {
    let (folder, name) = split(path);
    match top.descend(folder).and_then(|folder| folder.stat(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound || is_obstacle(&error) => Ok(None),
        found => found,
    }
}

fn has_mark(top: &Directory, path: &[u8], mark: Mark) -> io::Result<bool> {
    Ok(stat(top, path)?.is_some_and(|stat| Mark::of(&stat) == mark))
}

/// What a file would replace at `path`. It fails if the file can never have that name.
pub(super) fn look(top: &Directory, path: &[u8], is_link: bool) -> io::Result<Option<Stat>> {
    let (above, name) = split(path);
    let mut folder = top.clone();
    for step in components(above) {
        match folder.descend(step) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                components(path).try_for_each(|name| folder.stat(name).map(drop))?;
                return Ok(None);
            }
            below => folder = below?,
        }
    }
    let found = folder.stat(name)?;
    match found.as_ref().map(Stat::kind) {
        Some(Kind::Directory) => return Err(nix::Error::EISDIR.into()),
        Some(Kind::Symlink) if !is_link && folder.leads_to_directory(name) => {
            let reason = "the destination has a link to a folder under that name";
            return Err(io::Error::new(ErrorKind::IsADirectory, reason));
        }
        _ => {}
    }
    Ok(found)
}

/// Fails now if `path` could not be made later. `reopens`: its folder may be read-only until then.
pub(super) fn check_writable(top: &Directory, path: &[u8], reopens: bool) -> io::Result<()> {
    let mut folder = top.clone();
    for name in components(split(path).0) {
        let Ok(below) = folder.descend(name) else { break };
        folder = below;
    }
    match folder.check_writable() {
        Err(error) if reopens && error.kind() == ErrorKind::PermissionDenied => Ok(()),
        checked => checked,
    }
}

pub(super) fn make_folders(top: &Directory, path: &[u8]) -> io::Result<Directory> {
    match top.descend(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => components(path)
            .try_fold(top.clone(), |folder, name| folder.make_directory(name, FOLDER_MODE)),
        folder => folder,
    }
}

/// Makes the folder of a draft, in an area that exists. Returns whether the draft does.
pub(super) fn prepare_draft(top: &Directory, draft: &[u8]) -> io::Result<bool> {
    let (folder, name) = split(draft);
    let (area, folder) = split(folder);
    Ok(top.descend(area)?.make_directory(folder, FOLDER_MODE)?.stat(name)?.is_some())
}

pub(super) fn remove_draft(top: &Directory, draft: &[u8]) -> io::Result<()> {
    top.descend(split(draft).0)?.remove(split(draft).1, false)
}

/// Removes a file, and the folders above it that this leaves empty.
pub(super) fn remove_with_folders(top: &Directory, mut path: &[u8]) -> io::Result<()> {
    remove_draft(top, path)?;
    while let (folder @ [_, ..], _) = split(path) {
        top.descend(split(folder).0)?.remove(split(folder).1, true)?;
        path = folder;
    }
    Ok(())
}

/// Makes a draft of the file at `from`, if that is still the one with `mark` and can be linked.
pub(super) fn link_draft(top: &Directory, from: &[u8], mark: Mark, draft: &[u8]) -> bool {
    let link = || {
        if prepare_draft(top, draft)? {
            return Ok(());
        }
        let ((old_folder, old), (folder, name)) = (split(from), split(draft));
        // The link is checked, since the old name could change hands after a check of its own.
        outside::replace(&top.descend(folder)?, name, |folder, hidden| {
            top.descend(old_folder)?.link(old, folder, hidden)?;
            if has_mark(folder, hidden, mark)? { Ok(()) } else { Err(outside::changed()) }
        })
    };
    link().is_ok()
}

/// Gives `to` a hard link to a file, or failing that a copy.
fn duplicate(from: &Directory, name: &[u8], to: &Directory, new_name: &[u8]) -> io::Result<()> {
    let Err(refusal) = from.link(name, to, new_name) else { return Ok(()) };
    let stat = from.stat(name)?.ok_or(ErrorKind::NotFound)?;
    match stat.kind() {
        Kind::Symlink => to.symlink(new_name, &from.read_link(name)?, stat.mtime_ns),
        Kind::File => {
            let mut copy = to.create(new_name)?;
            io::copy(&mut from.open_file(name, OFlag::O_RDONLY)?, &mut copy)?;
            Directory::stamp(&copy, stat.mode, stat.mtime_ns)?;
            copy.sync_all()
        }
        _ => Err(refusal),
    }
}

/// Gives a draft its name. A `shared` one stays where it is too. `NotFound` if it is gone.
pub(super) fn place(top: &Directory, draft: &[u8], shared: bool, path: &[u8]) -> io::Result<Mark> {
    let ((area, old), (folder, name)) = (split(draft), split(path));
    let area = top.descend(area)?;
    let mut mark = Mark::of(&area.stat(old)?.ok_or(ErrorKind::NotFound)?);
    let folder = make_folders(top, folder)?;
    // A rename between two links of one file would leave both.
    if has_mark(&folder, name, mark)? {
        return Ok(mark);
    }
    if !shared {
        match area.rename(old, &folder, name) {
            // Another file system or project is mounted below the top.
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
            renamed => return renamed.map(|()| mark),
        }
    }
    outside::replace(&folder, name, |folder, hidden| {
        duplicate(&area, old, folder, hidden)?;
        mark = Mark::of(&folder.stat(hidden)?.ok_or(ErrorKind::NotFound)?);
        Ok(())
    })?;
    Ok(mark)
}

/// Appends a draft to the file that has `mark`. `NotFound` if either is gone.
pub(super) fn append(top: &Directory, draft: &[u8], path: &[u8], mark: Mark) -> io::Result<Mark> {
    let open = |path: &[u8], flags| top.descend(split(path).0)?.open_file(split(path).1, flags);
    let (mut tail, mut file) = (open(draft, OFlag::O_RDONLY)?, open(path, OFlag::O_WRONLY)?);
    let (found, new) = (file.metadata()?, stat(top, draft)?.ok_or(ErrorKind::NotFound)?);
    if (found.len(), found.ino(), found.nlink()) != (mark.size, mark.inode, 1) {
        return Err(ErrorKind::NotFound.into());
    }
    file.seek(SeekFrom::Start(mark.size))?;
    if let Err(error) = io::copy(&mut tail, &mut file).and_then(|_| file.sync_data()) {
        _ = file.set_len(mark.size).and_then(|()| Directory::stamp(&file, new.mode, mark.mtime_ns));
        return Err(error);
    }
    Directory::stamp(&file, new.mode, new.mtime_ns)?;
    Ok(Mark::of(&stat(top, path)?.ok_or(ErrorKind::NotFound)?))
}

/// Removes a file if it still has `mark`, or with no mark a folder if it is empty.
pub(super) fn remove(top: &Directory, path: &[u8], mark: Option<Mark>) -> io::Result<()> {
    let is_ours =
        |stat: Stat| mark.map_or(stat.kind() == Kind::Directory, |it| Mark::of(&stat) == it);
    if !stat(top, path)?.is_some_and(is_ours) {
        return Ok(());
    }
    let (folder, name) = split(path);
    match top.descend(folder)?.remove(name, mark.is_none()) {
        Err(error)
            if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) =>
        {
            Ok(())
        }
        removed => removed,
    }
}

/// Calls `visit` for each name in a folder, and stops at its first error.
pub(super) fn each_name(
    folder: &Directory,
    mut visit: impl FnMut(Listed) -> io::Result<()>,
) -> io::Result<()> {
    let mut names = folder.names()?;
    loop {
        let page = names.next_page(PAGE_NAMES)?;
        if page.is_empty() {
            return Ok(());
        }
        page.into_iter().try_for_each(&mut visit)?;
    }
}

/// Files with their marks, and folders, by path.
pub(super) type Known = HashMap<Vec<u8>, Option<Mark>>;

fn is_known(known: &Known, folder: &Directory, path: &[u8], listed: &Listed) -> io::Result<bool> {
    match (known.get(path), Kind::of(listed.mode) == Kind::Directory) {
        (Some(None), true) => Ok(true),
        (Some(Some(mark)), false) => has_mark(folder, &listed.name, *mark),
        _ => Ok(false),
    }
}

/// Moves a folder to `trash` in one step. It fails if the folder holds anything that is not known.
pub(super) fn discard(top: &Directory, path: &[u8], known: &Known, trash: &[u8]) -> io::Result<()> {
    fn check(folder: &Directory, path: &[u8], known: &Known) -> io::Result<()> {
        each_name(folder, |listed| {
            let path = join(path, &listed.name);
            match is_known(known, folder, &path, &listed)? {
                false => Err(ErrorKind::DirectoryNotEmpty.into()),
                true if known[&path].is_none() => {
                    check(&folder.descend(&listed.name)?, &path, known)
                }
                true => Ok(()),
            }
        })
    }
    check(&top.descend(path)?, path, known)?;
    rename(top, path, trash)
}

fn rename(top: &Directory, from: &[u8], to: &[u8]) -> io::Result<()> {
    let ((from_folder, from), (to_folder, to)) = (split(from), split(to));
    top.descend(from_folder)?.rename(from, &make_folders(top, to_folder)?, to)
}

/// Gives the folder `built` the name `path` in one step. If a folder has that name, all that is in
/// it stays, unless `built` has the same name or it is in `dropped`.
pub(super) fn swap(top: &Directory, built: &[u8], path: &[u8], dropped: &Known) -> io::Result<()> {
    match rename(top, built, path) {
        Err(error)
            if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) => {}
        renamed => return renamed,
    }
    let (old, new) = (top.descend(path)?, top.descend(built)?);
    carry_over(&old, &new, path, dropped)?;
    let ((area, built_name), (folder, name)) = (split(built), split(path));
    if top.descend(area)?.exchange(built_name, &top.descend(folder)?, name).is_err() {
        // Lustre and NFS have no exchange. A crash between these leaves the old one in sight.
        let aside = [path, b".replaced"].concat();
        rename(top, path, &aside)?;
        rename(top, built, path).inspect_err(|_| _ = rename(top, &aside, path))?;
        rename(top, &aside, built)?;
    }
    // Somebody else may have added to the old one meanwhile.
    carry_over(&old, &new, path, dropped)
}

fn carry_over(old: &Directory, new: &Directory, path: &[u8], dropped: &Known) -> io::Result<()> {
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
pub(super) fn remove_tree(folder: &Directory, name: &[u8]) -> io::Result<()> {
    let Some(stat) = folder.stat(name)? else { return Ok(()) };
    if stat.kind() != Kind::Directory {
        return folder.remove(name, false);
    }
    let is_open = stat.mode & libc::S_IRWXU == libc::S_IRWXU;
    let inner =
        if is_open { folder.descend(name)? } else { folder.make_directory(name, stat.mode)? };
    each_name(&inner, |listed| match Kind::of(listed.mode) {
        Kind::Directory => remove_tree(&inner, &listed.name),
        _ => inner.remove(&listed.name, false),
    })?;
    folder.remove(name, true)
}
