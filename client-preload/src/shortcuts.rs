//! Lets the commonest calls outside the mount skip their handlers.
//!
//! Saving the registers for Rust costs as much as a handler does, and the cheapest calls would feel
//! both. A shortcut says yes only where the kernel's answer is right. Only that of `close` changes
//! anything.

use core::sync::atomic::{AtomicU16, AtomicU32, Ordering::Relaxed};

use libc::*;
use mayfly_patcher::Shortcut;

use crate::descriptors::{self, fact};
use crate::kernel::PAGE_BYTES;
use crate::settings::Settings;
use crate::{attach, device, memory, mount_point, process, working_directory};

/// The first byte of the mount's name, and above it the name's length.
static MOUNT_NAME: AtomicU32 = AtomicU32::new(0);
/// The length of the mount's path, or more than a page if no absolute path may pass.
static MOUNT_BYTES: AtomicU32 = AtomicU32::new(0);
/// That path's last two bytes.
static MOUNT_END: AtomicU16 = AtomicU16::new(0);

core::arch::global_asm!(
    include_str!("shortcuts_x86_64.s"),
    table = sym descriptors::TABLE,
    rows = const descriptors::ROWS,
    row_bytes = const size_of::<descriptors::Row>(),
    state = const descriptors::STATE_OFFSET,
    facts = const descriptors::FACTS,
    busy = const descriptors::BUSY,
    change = const descriptors::CHANGE,
    foreign = const fact::FOREIGN,
    elsewhere = const fact::ELSEWHERE,
    process = sym process::PROCESS,
    spawning = const process::SPAWNING_OFFSET,
    readable = sym memory::READABLE,
    era = sym memory::ERA,
    pages_kept = const memory::PAGES_KEPT,
    page_bytes = const PAGE_BYTES,
    page_bits = const PAGE_BYTES.ilog2(),
    seen_minor = sym mount_point::SEEN_MINOR,
    not_fuse = const mount_point::NOT_FUSE,
    fuse_minor = sym attach::FUSE_MINOR,
    shown_minor = sym device::SHOWN_MINOR,
    working_directory = sym working_directory::STATE,
    outside = const working_directory::OUTSIDE,
    mount_name = sym MOUNT_NAME,
    mount_bytes = sym MOUNT_BYTES,
    mount_end = sym MOUNT_END,
    proc = const u32::from_le_bytes(*b"proc"),
    dev = const u32::from_le_bytes(*b"dev/"),
    shm = const u32::from_le_bytes(*b"/shm"),
    no_follow = const AT_SYMLINK_NOFOLLOW,
    empty_path = const AT_EMPTY_PATH,
    duplicate = const F_DUPFD,
    duplicate_cloexec = const F_DUPFD_CLOEXEC,
);

unsafe extern "C" {
    fn mayfly_if_foreign();
    fn mayfly_forget_if_foreign();
    fn mayfly_if_first_and_third_foreign();
    fn mayfly_if_elsewhere();
    fn mayfly_if_elsewhere_and_not_copied();
    fn mayfly_if_absolute();
    fn mayfly_if_both_absolute();
    fn mayfly_if_both_absolute_at();
    fn mayfly_if_entry_outside();
    fn mayfly_if_left_to_fuse();
    fn mayfly_if_pathless_or_unfollowed();
    // These are named for the argument that holds the flags.
    fn mayfly_if_unfollowed_by_third();
    fn mayfly_if_unfollowed_by_fourth();
    fn mayfly_if_unfollowed_by_fifth();
}

/// Call from the constructor.
pub(crate) fn start(settings: &Settings) {
    let (path, name) = (settings.mount.to_bytes(), settings.mount_name);
    let first = name.first().map_or(0, |&byte| u32::from(byte));
    MOUNT_NAME.store((name.len() as u32) << 8 | first, Relaxed);
    let end = path.last_chunk().filter(|_| !settings.is_auditor);
    MOUNT_BYTES.store(end.map_or(PAGE_BYTES + 1, |_| path.len()) as u32, Relaxed);
    MOUNT_END.store(end.map_or(0, |&end| u16::from_le_bytes(end)), Relaxed);
}

#[allow(non_upper_case_globals)]
pub(crate) fn shortcut(number: i64) -> Option<Shortcut> {
    Some(match number {
        SYS_read | SYS_readv | SYS_pread64 | SYS_preadv | SYS_preadv2 | SYS_lseek => {
            mayfly_if_foreign
        }
        SYS_write | SYS_writev | SYS_pwrite64 | SYS_pwritev | SYS_pwritev2 => mayfly_if_foreign,
        SYS_fstat | SYS_getdents64 | SYS_fchmod | SYS_fchown | SYS_flock => mayfly_if_elsewhere,
        SYS_fgetxattr | SYS_flistxattr | SYS_fsetxattr => mayfly_if_elsewhere,
        SYS_copy_file_range | SYS_splice => mayfly_if_first_and_third_foreign,
        SYS_close => mayfly_forget_if_foreign,
        SYS_fcntl => mayfly_if_elsewhere_and_not_copied,
        SYS_stat | SYS_lstat | SYS_access | SYS_mkdir | SYS_rmdir | SYS_unlink => {
            mayfly_if_absolute
        }
        SYS_chmod | SYS_chown | SYS_lchown | SYS_utime | SYS_utimes => mayfly_if_absolute,
        SYS_getxattr | SYS_lgetxattr | SYS_listxattr | SYS_llistxattr => mayfly_if_absolute,
        SYS_rename | SYS_link => mayfly_if_both_absolute,
        SYS_renameat | SYS_renameat2 => mayfly_if_both_absolute_at,
        SYS_mkdirat | SYS_unlinkat => mayfly_if_entry_outside,
        SYS_fchmodat | SYS_faccessat | SYS_faccessat2 => mayfly_if_left_to_fuse,
        SYS_statx => mayfly_if_unfollowed_by_third,
        SYS_newfstatat => mayfly_if_unfollowed_by_fourth,
        SYS_utimensat => mayfly_if_pathless_or_unfollowed,
        SYS_fchownat => mayfly_if_unfollowed_by_fifth,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use core::ffi::CStr;
    use core::ptr::null_mut;
    use core::sync::atomic::AtomicU64;
    use std::sync::{Mutex, MutexGuard, PoisonError};

    use mayfly_protocol::Ino;
    use mayfly_protocol::layout::Placeholder;
    use proptest::prelude::*;

    use super::*;
    use crate::descriptors::Descriptor;

    extern crate std;

    const FOLDER: i32 = 900;
    const MOUNT: &[u8] = b"bb";
    const SHORT_PATH: &CStr = c"/dev/shm/bb";
    const LONG_PATH: &CStr = c"/scratch/of/a/cluster/with/long/paths/job-4711/bb";
    static BOARD_MINOR: AtomicU32 = AtomicU32::new(0);

    #[repr(align(4096))]
    struct Page([u8; PAGE_BYTES]);

    fn mount_at(mount: &'static CStr, is_auditor: bool) {
        start(&Settings { mount, mount_name: MOUNT, is_auditor, ..*crate::settings::get() });
    }

    /// Sets up a process that is all outside, with FUSE mounted. Tests take turns with it.
    fn outsider() -> MutexGuard<'static, ()> {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        mount_at(SHORT_PATH, false);
        device::SHOWN_MINOR.store(0, Relaxed);
        (0..3).for_each(|stream| descriptors::remember_foreign(stream, false));
        descriptors::remember_foreign(FOLDER, true);
        spawning().store(0, Relaxed);
        working_directory::STATE.store(working_directory::OUTSIDE, Relaxed);
        mount_point::SEEN_MINOR.store(40, Relaxed);
        BOARD_MINOR.store(40, Relaxed);
        attach::FUSE_MINOR.store((&raw const BOARD_MINOR).cast_mut(), Relaxed);
        turn
    }

    fn spawning() -> &'static AtomicU64 {
        // SAFETY: that is the field's place.
        unsafe { &*(&raw const process::PROCESS).byte_add(process::SPAWNING_OFFSET).cast() }
    }

    fn passes(number: i64, fd: i32, rest: [usize; 4]) -> bool {
        passes_with_first(number, fd as usize, rest)
    }

    /// What the shortcuts say of an absolute path, whichever argument that is.
    fn passes_absolute(path: usize) -> bool {
        let answer = passes_with_first(SYS_chmod, path, [0; 4]);
        for number in [SYS_unlinkat, SYS_fchmodat, SYS_statx, SYS_newfstatat, SYS_fchownat] {
            assert_eq!(passes(number, AT_FDCWD, [path, 0, 0, 0]), answer, "call {number}");
        }
        let other = page_with(b"/usr/lib");
        for [from, to] in [[path, checked(&other.0)], [checked(&other.0), path]] {
            assert_eq!(passes_with_first(SYS_rename, from, [to, 0, 0, 0]), answer);
            assert_eq!(passes(SYS_renameat, AT_FDCWD, [from, 0, to, 0]), answer);
        }
        answer
    }

    fn passes_with_first(number: i64, first: usize, rest: [usize; 4]) -> bool {
        let answer: usize;
        // SAFETY: this is the convention of a `Shortcut`.
        unsafe {
            core::arch::asm!(
                "call {}", in(reg) shortcut(number).unwrap(),
                in("rdi") first, in("rsi") rest[0], in("rdx") rest[1], in("r10") rest[2],
                in("r8") rest[3], out("rax") answer, out("rcx") _, out("r11") _,
            );
        }
        answer as u8 != 0
    }

    /// The address of a path, whose page is then known to be readable.
    fn checked(path: &[u8]) -> usize {
        memory::load::<u8>(path.as_ptr() as usize).unwrap();
        path.as_ptr() as usize
    }

    fn page_with(path: &[u8]) -> Page {
        let mut page = Page([0; _]);
        put(&mut page, PAGE_BYTES, path);
        page
    }

    /// Puts a path `left` bytes before the end of a page.
    fn put<'a>(page: &'a mut Page, left: usize, path: &[u8]) -> &'a [u8] {
        let place = &mut page.0[PAGE_BYTES - left..];
        place[..path.len()].copy_from_slice(path);
        place[path.len()] = 0;
        place
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn only_a_short_name_that_cannot_be_the_mount_passes(
            path in "[b.]{0,3}|[abc.][abc./]{0,5}|[ab\u{af}]{10,34}/?a?",
            left in prop_oneof![1..80usize, Just(PAGE_BYTES)],
            after in prop_oneof![Just(b'/'), any::<u8>()],
        ) {
            let _turn = outsider();
            let (path, mut page) = (path.as_bytes(), Page([after; _]));
            let left = left.max(path.len() + 1);
            let place = put(&mut page, left, path);
            let may_be_mount = path.len() == MOUNT.len() && path[0] == MOUNT[0];
            let is_plain = !path.contains(&b'/') && !path.starts_with(b".") && !may_be_mount;
            let passed = passes(SYS_unlinkat, FOLDER, [checked(place), 0, 0, 0]);
            prop_assert_eq!(passed, is_plain && path.len() < 32 && left >= 32);
        }

        #[test]
        fn only_an_absolute_path_that_starts_outside_passes(
            mount in prop_oneof![Just(SHORT_PATH), Just(LONG_PATH)],
            start in proptest::option::of("/(proc|project|dev|dev/shm|device|usr)?/"),
            rest in "(/[ab]{0,3}){0,3}",
            left in prop_oneof![1..80usize, Just(PAGE_BYTES)],
        ) {
            let _turn = outsider();
            mount_at(mount, false);
            let (mount, mut page) = (mount.to_str().unwrap(), Page([b'-'; _]));
            let path = [start.as_deref().unwrap_or(mount), &rest].concat();
            let left = left.max(path.len() + 1);
            let is_device = path.starts_with("/dev/") && !path.starts_with("/dev/shm");
            let may_be_mount = path.get(..mount.len()).is_some_and(|it| it.ends_with("bb"));
            let is_plain = !path.starts_with("/proc") && !is_device && !may_be_mount;
            let passed = passes_absolute(checked(put(&mut page, left, path.as_bytes())));
            prop_assert_eq!(passed, is_plain && left >= mount.len().max(32));
        }
    }

    #[test]
    fn a_path_in_a_page_that_has_not_been_checked_is_not_read() {
        let _turn = outsider();
        for address in [0, PAGE_BYTES, usize::MAX - 64] {
            assert!(!passes(SYS_unlinkat, FOLDER, [address, 0, 0, 0]) && !passes_absolute(address));
        }
    }

    #[test]
    fn a_path_that_may_start_in_the_mount_needs_its_handler() {
        let _turn = outsider();
        let [relative, absolute] = [&b"usr/lib"[..], b"/usr/lib"].map(page_with);
        assert!(!passes_with_first(SYS_chmod, checked(&relative.0), [0; 4]));
        // To an auditor, a program's origin can stand for a folder in the mount.
        mount_at(SHORT_PATH, true);
        assert!(!passes_absolute(checked(&absolute.0)));
    }

    #[test]
    fn a_call_that_follows_a_link_needs_its_handler() {
        let _turn = outsider();
        let [name, empty] = [&b"name"[..], b""].map(page_with);
        let calls = [(SYS_statx, 1), (SYS_newfstatat, 2), (SYS_utimensat, 2), (SYS_fchownat, 3)];
        for (number, place) in calls {
            let passes_with = |path: &Page, flags: i32| {
                let mut rest = [checked(&path.0), usize::MAX, usize::MAX, usize::MAX];
                rest[place] = flags as usize;
                passes(number, FOLDER, rest)
            };
            assert!(passes_with(&name, AT_SYMLINK_NOFOLLOW) && passes_with(&empty, AT_EMPTY_PATH));
            assert!(!passes_with(&name, 0) && !passes_with(&name, AT_EMPTY_PATH));
        }
    }

    #[test]
    fn a_descriptor_passes_as_far_as_it_is_known() {
        let _turn = outsider();
        let seen = |fd| [SYS_read, SYS_getdents64].map(|number| passes(number, fd, [0; 4]));
        assert_eq!(seen(FOLDER), [true, true]);
        assert!(passes(SYS_utimensat, FOLDER, [0; 4]) && passes(SYS_splice, FOLDER, [0, 1, 0, 0]));
        let copies = |command: i32| !passes(SYS_fcntl, FOLDER, [command as usize, 0, 0, 0]);
        assert_eq!([F_DUPFD, F_DUPFD_CLOEXEC, F_GETFL].map(copies), [true, true, false]);
        descriptors::remember_foreign(FOLDER, false);
        assert!(!passes(SYS_fchmodat, FOLDER, [checked(&page_with(b"name").0), 0, 0, 0]));
        assert_eq!(seen(FOLDER), [true, false]);
        Descriptor::new(FOLDER, Placeholder::Directory, Ino::ROOT, O_RDONLY).remember();
        for fd in [FOLDER, FOLDER + 1, AT_FDCWD, -1, descriptors::ROWS as i32, i32::MAX] {
            assert_eq!(seen(fd), [false, false], "{fd}");
            assert!(!passes(SYS_utimensat, fd, [0; 4]) && !passes(SYS_splice, fd, [0, 1, 0, 0]));
            assert!(!passes(SYS_copy_file_range, 0, [0, fd as usize, 0, 0]), "{fd}");
        }
    }

    #[test]
    fn a_close_forgets_a_foreign_descriptor_and_what_is_being_learnt_of_it() {
        let _turn = outsider();
        let close = || passes(SYS_close, FOLDER, [0; 4]);
        assert!(close());
        assert!(!passes(SYS_read, FOLDER, [0; 4]) && !close());
        descriptors::remember_foreign(FOLDER, false);
        descriptors::note_if_elsewhere(FOLDER, close);
        assert!(!descriptors::is_elsewhere(FOLDER));
        Descriptor::new(FOLDER, Placeholder::BackingFile, Ino::ROOT, O_RDWR).remember();
        assert!(!close() && descriptors::get_if_used(FOLDER).is_some());
    }

    #[test]
    fn a_link_is_left_to_fuse_only_while_the_kernel_finds_its_way() {
        let changes: [fn(); _] = [
            || spawning().store(1, Relaxed),
            || BOARD_MINOR.store(41, Relaxed),
            || attach::FUSE_MINOR.store(null_mut(), Relaxed),
            || mount_point::SEEN_MINOR.store(mount_point::NOT_FUSE, Relaxed),
            || working_directory::STATE.store(Ino::ROOT.0, Relaxed),
            working_directory::forget,
            || descriptors::forget(0),
            || descriptors::forget(1),
            || descriptors::forget(2),
            || device::SHOWN_MINOR.store(39, Relaxed),
        ];
        let [name, path] = [&b"name"[..], b"/usr/lib"].map(page_with);
        for (index, change) in changes.into_iter().enumerate() {
            let _turn = outsider();
            let by_name = || passes(SYS_fchmodat, FOLDER, [checked(&name.0), 0, 0, 0]);
            let are_left = || [by_name(), passes_absolute(checked(&path.0))];
            assert_eq!(are_left(), [true; 2]);
            device::SHOWN_MINOR.store(40, Relaxed);
            assert_eq!(are_left(), [true; 2]);
            change();
            assert_eq!(are_left(), [false; 2], "change {index}");
        }
    }
}
