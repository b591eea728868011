//! Lets the commonest calls outside the mount skip their handlers.
//!
//! Saving the registers for Rust costs as much as a handler does, and the cheapest calls would feel
//! both. A shortcut changes nothing, and says yes only where the handler would pass the call on.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use libc::*;
use mayfly_patcher::Shortcut;

use crate::descriptors::{self, fact};
use crate::kernel::PAGE_BYTES;
use crate::{attach, memory, mount_point, process, working_directory};

/// The first byte of the mount's name, and above it the name's length.
static MOUNT_NAME: AtomicU32 = AtomicU32::new(0);

core::arch::global_asm!(
    include_str!("shortcuts_x86_64.s"),
    table = sym descriptors::TABLE,
    rows = const descriptors::ROWS,
    row_bytes = const size_of::<descriptors::Row>(),
    state = const descriptors::STATE_OFFSET,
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
    working_directory = sym working_directory::STATE,
    outside = const working_directory::OUTSIDE,
    mount_name = sym MOUNT_NAME,
    no_follow = const AT_SYMLINK_NOFOLLOW,
    empty_path = const AT_EMPTY_PATH,
    duplicate = const F_DUPFD,
    duplicate_cloexec = const F_DUPFD_CLOEXEC,
);

unsafe extern "C" {
    fn mayfly_if_foreign();
    fn mayfly_if_elsewhere();
    fn mayfly_if_elsewhere_and_not_copied();
    fn mayfly_if_entry_outside();
    fn mayfly_if_left_to_fuse();
    // These are named for the argument that holds the flags.
    fn mayfly_if_unfollowed_by_third();
    fn mayfly_if_unfollowed_by_fourth();
    fn mayfly_if_unfollowed_by_fifth();
}

/// Call from the constructor.
pub(crate) fn start(mount_name: &[u8]) {
    let first = mount_name.first().map_or(0, |&byte| u32::from(byte));
    MOUNT_NAME.store((mount_name.len() as u32) << 8 | first, Relaxed);
}

#[allow(non_upper_case_globals)]
pub(crate) fn shortcut(number: i64) -> Option<Shortcut> {
    Some(match number {
        SYS_read | SYS_readv | SYS_pread64 | SYS_preadv | SYS_preadv2 | SYS_lseek => {
            mayfly_if_foreign
        }
        SYS_write | SYS_writev | SYS_pwrite64 | SYS_pwritev | SYS_pwritev2 => mayfly_if_foreign,
        SYS_fstat | SYS_getdents64 | SYS_fchmod | SYS_fchown | SYS_flock => mayfly_if_elsewhere,
        SYS_fcntl => mayfly_if_elsewhere_and_not_copied,
        SYS_mkdirat | SYS_unlinkat => mayfly_if_entry_outside,
        SYS_fchmodat | SYS_faccessat | SYS_faccessat2 => mayfly_if_left_to_fuse,
        SYS_statx => mayfly_if_unfollowed_by_third,
        SYS_newfstatat | SYS_utimensat => mayfly_if_unfollowed_by_fourth,
        SYS_fchownat => mayfly_if_unfollowed_by_fifth,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use core::ptr::null_mut;
    use core::sync::atomic::AtomicU64;
    use std::sync::{Mutex, MutexGuard, PoisonError};

    use mayfly_protocol::Ino;
    use mayfly_protocol::layout::StandIn;
    use proptest::prelude::*;

    use super::*;
    use crate::descriptors::Descriptor;

    extern crate std;

    const FOLDER: i32 = 900;
    const MOUNT: &[u8] = b"bb";
    static BOARD_MINOR: AtomicU32 = AtomicU32::new(0);

    #[repr(align(4096))]
    struct Page([u8; PAGE_BYTES]);

    /// Sets up a process that is all outside, with FUSE mounted. Tests take turns with it.
    fn outsider() -> MutexGuard<'static, ()> {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        start(MOUNT);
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
        let answer: usize;
        // SAFETY: this is the convention of a `Shortcut`.
        unsafe {
            core::arch::asm!(
                "call {}", in(reg) shortcut(number).unwrap(),
                in("edi") fd, in("rsi") rest[0], in("rdx") rest[1], in("r10") rest[2],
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
        page.0[..path.len()].copy_from_slice(path);
        page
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
            path in "[b.]{0,3}|[abc./]{0,6}|[ab\u{af}]{10,34}/?a?",
            left in prop_oneof![1..80usize, Just(PAGE_BYTES)],
            after in prop_oneof![Just(b'/'), any::<u8>()],
        ) {
            let _turn = outsider();
            let (path, mut page) = (path.as_bytes(), Page([after; _]));
            let left = left.max(path.len() + 1);
            let place = &mut page.0[PAGE_BYTES - left..];
            place[..path.len()].copy_from_slice(path);
            place[path.len()] = 0;
            let may_be_mount = path.len() == MOUNT.len() && path[0] == MOUNT[0];
            let is_plain = !path.contains(&b'/') && !path.starts_with(b".") && !may_be_mount;
            let passed = passes(SYS_unlinkat, FOLDER, [checked(place), 0, 0, 0]);
            prop_assert_eq!(passed, is_plain && path.len() < 32 && left >= 32);
        }
    }

    #[test]
    fn a_path_in_a_page_that_has_not_been_checked_is_not_read() {
        let _turn = outsider();
        for address in [0, PAGE_BYTES, usize::MAX - 64] {
            assert!(!passes(SYS_unlinkat, FOLDER, [address, 0, 0, 0]));
        }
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
        let copies = |command: i32| !passes(SYS_fcntl, FOLDER, [command as usize, 0, 0, 0]);
        assert_eq!([F_DUPFD, F_DUPFD_CLOEXEC, F_GETFL].map(copies), [true, true, false]);
        descriptors::remember_foreign(FOLDER, false);
        assert_eq!(seen(FOLDER), [true, false]);
        Descriptor::new(FOLDER, StandIn::Directory, Ino::ROOT, O_RDONLY).remember();
        for fd in [FOLDER, FOLDER + 1, AT_FDCWD, -1, descriptors::ROWS as i32, i32::MAX] {
            assert_eq!(seen(fd), [false, false], "{fd}");
        }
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
            || descriptors::remember_foreign(FOLDER, false),
        ];
        let name = page_with(b"name");
        for (index, change) in changes.into_iter().enumerate() {
            let _turn = outsider();
            let is_left = || passes(SYS_fchmodat, FOLDER, [checked(&name.0), 0, 0, 0]);
            assert!(is_left());
            change();
            assert!(!is_left(), "change {index}");
        }
    }
}
