//! Lets calls on descriptors outside the mount skip their handlers.
//!
//! Saving the registers for Rust costs as much as such a handler does, and a small `read` or
//! `write` would feel both. A shortcut tests one bit that a handler has left in the table of
//! descriptors. It looks at no path and changes nothing.

use libc::*;
use mayfly_patcher::Shortcut;

use crate::files::descriptors::{self, fact};
use crate::process::fork;

core::arch::global_asm!(
    include_str!("shortcuts.s"),
    table = sym descriptors::TABLE,
    rows = const descriptors::ROWS,
    row_bytes = const size_of::<descriptors::Row>(),
    state = const descriptors::STATE_OFFSET,
    foreign = const fact::FOREIGN,
    elsewhere = const fact::ELSEWHERE,
    process = sym fork::PROCESS,
    spawning = const fork::SPAWNING_OFFSET,
    duplicate = const F_DUPFD,
    duplicate_cloexec = const F_DUPFD_CLOEXEC,
);

unsafe extern "C" {
    fn mayfly_if_foreign();
    fn mayfly_if_first_and_third_foreign();
    fn mayfly_if_elsewhere();
    fn mayfly_if_elsewhere_and_not_copied();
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
        SYS_fcntl => mayfly_if_elsewhere_and_not_copied,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use mayfly_protocol::Ino;
    use mayfly_protocol::layout::Placeholder;

    use super::*;
    use crate::files::descriptors::Descriptor;

    fn passes(number: i64, fd: i32, [second, third]: [i32; 2]) -> bool {
        let answer: usize;
        // SAFETY: this is the convention of a `Shortcut`.
        unsafe {
            core::arch::asm!(
                "call {}", in(reg) shortcut(number).unwrap(),
                in("rdi") fd, in("rsi") second, in("rdx") third,
                out("rax") answer, out("rcx") _, out("r11") _,
            );
        }
        answer as u8 != 0
    }

    #[test]
    fn a_descriptor_passes_as_far_as_it_is_known() {
        const FD: i32 = 900;
        const OTHER: i32 = 902;
        let seen = |fd| [SYS_read, SYS_getdents64].map(|number| passes(number, fd, [0; 2]));
        descriptors::remember_foreign(OTHER, false);
        descriptors::remember_foreign(FD, true);
        assert_eq!([seen(FD), seen(OTHER)], [[true, true], [true, false]]);
        assert!(passes(SYS_splice, FD, [0, OTHER]));
        let copies = |command| !passes(SYS_fcntl, FD, [command, 0]);
        assert_eq!([F_DUPFD, F_DUPFD_CLOEXEC, F_GETFL].map(copies), [true, true, false]);
        Descriptor::new(FD, Placeholder::Directory, Ino::ROOT, O_RDONLY).remember();
        for fd in [FD, FD + 1, AT_FDCWD, -1, descriptors::ROWS as i32, i32::MAX] {
            assert_eq!(seen(fd), [false, false], "{fd}");
            assert!(!passes(SYS_splice, fd, [0, OTHER]), "{fd}");
            assert!(!passes(SYS_copy_file_range, OTHER, [0, fd]), "{fd}");
        }
    }
}
