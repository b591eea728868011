//! Moving this program's code to huge pages while it runs.

use std::ffi::c_void;
use std::ops::Range;
use std::{fs, io};

use super::huge::{HUGE_PAGE_BYTES, Room, collapse_at};

/// Replaces this program's code with a copy in huge pages. Other threads may be running it.
///
/// After a failure the rest stays as it was.
pub(crate) fn move_code_to_huge_pages() -> io::Result<()> {
    let maps = fs::read("/proc/self/maps")?;
    let here = (move_code_to_huge_pages as fn() -> _) as usize;
    let code = code_around(&String::from_utf8_lossy(&maps), here).ok_or(io::ErrorKind::NotFound)?;
    for start in (code.start - code.start % HUGE_PAGE_BYTES..code.end).step_by(HUGE_PAGE_BYTES) {
        let page = start..start + HUGE_PAGE_BYTES;
        let part = code.start.max(page.start)..code.end.min(page.end);
        if claim(page.start..part.start) && claim(part.end..page.end) {
            // SAFETY: that is how the page is made up.
            unsafe { replace_code(start, part) }?;
        }
    }
    Ok(())
}

/// The mapping that holds `address`, if it can be read and run but not written.
fn code_around(maps: &str, address: usize) -> Option<Range<usize>> {
    let code = |line: &str| {
        let mut fields = line.split(['-', ' ']);
        let mut number = || usize::from_str_radix(fields.next()?, 16).ok();
        Some(number()?..number()?).filter(|_| line.split(' ').nth(1) == Some("r-xp"))
    };
    maps.lines().filter_map(code).find(|code| code.contains(&address))
}

/// Keeps any other mapping out of `gap`. Returns false if there is one already.
fn claim(gap: Range<usize>) -> bool {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: it replaces nothing.
    let map = || unsafe { libc::mmap(gap.start as _, gap.len(), libc::PROT_NONE, flags, -1, 0) };
    gap.is_empty() || map().addr() == gap.start
}

/// # Safety
/// The huge page's worth of addresses from `start` must hold only `code` and claimed gaps.
unsafe fn replace_code(start: usize, code: Range<usize>) -> io::Result<()> {
    let room = Room::new()?;
    // SAFETY: the page lies in `room`, and there is no other reference to it.
    let copy = unsafe { std::slice::from_raw_parts_mut(room.page(), HUGE_PAGE_BYTES) };
    // SAFETY: the code can be read, and never changes.
    let bytes = unsafe { std::slice::from_raw_parts(code.start as *const u8, code.len()) };
    copy[code.start - start..][..code.len()].copy_from_slice(bytes);
    let copy = copy.as_mut_ptr().cast::<c_void>();
    collapse_at(copy.addr())?;
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: `copy` is not used again, and the kernel puts equal code in place in one step.
    let moved = unsafe {
        libc::mprotect(copy, HUGE_PAGE_BYTES, libc::PROT_READ | libc::PROT_EXEC) == 0
            && libc::mremap(copy, HUGE_PAGE_BYTES, HUGE_PAGE_BYTES, flags, start).addr() == start
    };
    if !moved {
        return Err(io::Error::last_os_error());
    }
    // It has a hole now, which another thread may have filled. The rest takes no memory.
    std::mem::forget(room);
    Ok(())
}

#[cfg(test)]
mod tests {
    use memmap2::MmapOptions;

    use super::*;

    #[test]
    fn only_what_runs_and_cannot_change_is_code() {
        let maps = "200000-23a000 r--p 00000000 fe:00 7 /opt/a r-xp/mayfly\n\
                    43a000-810000 r-xp 0003a000 fe:00 7 /opt/a r-xp/mayfly\n\
                    c00000-e00000 rwxp 00000000 00:00 0\n";
        assert_eq!(code_around(maps, 0x80_0001), Some(0x43_a000..0x81_0000));
        assert_eq!(
            [0x20_0000, 0x81_0000, 0xc0_0000].map(|at| code_around(maps, at)),
            [const { None }; 3]
        );
    }

    #[test]
    fn a_claim_leaves_a_mapping_alone() {
        let mut taken = MmapOptions::new().len(8192).map_anon().unwrap();
        taken.fill(7);
        let start = taken.as_ptr().addr();
        assert!(!claim(start + 4096..start + HUGE_PAGE_BYTES) && claim(start..start));
        assert!(taken[..] == [7; 8192]);
    }
}
