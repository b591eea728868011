//! Asking for huge pages one by one, with `MADV_COLLAPSE`, which came in Linux 6.1.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use memmap2::{MmapOptions, MmapRaw};
use nix::sys::prctl::{get_thp_disable, set_thp_disable};

pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Makes one huge page of what is mapped at `address`. No byte changes.
pub(super) fn collapse_at(address: usize) -> io::Result<()> {
    const MADV_COLLAPSE: i32 = 25;
    /// The daemon keeps them off for the sake of its heap, and that holds for all its threads.
    static SETTING: Mutex<()> = Mutex::new(());

    let _turn = SETTING.lock();
    let were_off = get_thp_disable()?;
    set_thp_disable(false)?;
    // SAFETY: this advice changes neither content nor access.
    let advised = unsafe { libc::madvise(address as *mut c_void, HUGE_PAGE_BYTES, MADV_COLLAPSE) };
    let collapsed = nix::Error::result(advised);
    set_thp_disable(were_off)?;
    Ok(collapsed.map(drop)?)
}

/// Fresh memory that holds a huge page's worth of addresses, aligned as one must be.
pub(super) struct Room(MmapRaw);

impl Room {
    pub(super) fn new() -> io::Result<Room> {
        Ok(Room(MmapOptions::new().len(2 * HUGE_PAGE_BYTES).map_anon()?.into()))
    }

    pub(super) fn page(&self) -> *mut u8 {
        self.0.as_mut_ptr().map_addr(|address| address.next_multiple_of(HUGE_PAGE_BYTES))
    }
}

/// A part of a file on tmpfs that lies in one huge page, which stays when this is dropped.
pub(crate) struct HugePage(Room);

impl HugePage {
    /// Has the kernel make one at `offset`. The file must reach its end, and not all be a hole there.
    pub(crate) fn make(file: &File, offset: u64) -> io::Result<HugePage> {
        // The address must be aligned as the offset is, which the kernel sees to only on some mounts.
        let room = Room::new()?;
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        let (start, file) = (room.page().cast(), file.as_raw_fd());
        // SAFETY: the mapping replaces a part of `room`, which nothing reads, and goes with it.
        if unsafe { libc::mmap(start, HUGE_PAGE_BYTES, access, flags, file, offset as i64) }
            != start
        {
            return Err(io::Error::last_os_error());
        }
        collapse_at(start.addr()).map(|()| HugePage(room))
    }

    /// Copies `bytes` to `place` in the page, and returns false if they do not fit.
    ///
    /// The process may get `SIGBUS` if the file has been cut or punched there since the page was made.
    pub(crate) fn write(&self, place: usize, bytes: &[u8]) -> bool {
        let fits = place.checked_add(bytes.len()).is_some_and(|end| end <= HUGE_PAGE_BYTES);
        if fits {
            // SAFETY: the range lies in the mapping, to which there is no reference.
            unsafe { copy_past_cache(bytes, self.0.page().add(place)) };
        }
        fits
    }
}

/// A plain store first fetches the line that it replaces, which makes a long copy a third slower.
///
/// # Safety
/// `into` must have room for `bytes`, apart from them.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_past_cache(bytes: &[u8], into: *mut u8) {
    use std::arch::x86_64::*;
    const LINE_BYTES: usize = 64;
    const PREFETCH_BYTES: usize = 2048;

    let (head, rest) = bytes.split_at(into.align_offset(LINE_BYTES).min(bytes.len()));
    let (lines, tail) = rest.as_chunks::<LINE_BYTES>();
    // SAFETY: the three parts make up `bytes`, and the lines go to aligned addresses. Every x86-64
    // processor has SSE2, and a prefetch may name any address.
    unsafe {
        into.copy_from_nonoverlapping(head.as_ptr(), head.len());
        let mut place = into.add(head.len()).cast::<__m128i>();
        for line in lines {
            _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().wrapping_add(PREFETCH_BYTES).cast());
            for part in line.as_chunks::<16>().0 {
                _mm_stream_si128(place, _mm_loadu_si128(part.as_ptr().cast()));
                place = place.add(1);
            }
        }
        // Nothing else orders such stores before the one that announces them.
        _mm_sfence();
        place.cast::<u8>().copy_from_nonoverlapping(tail.as_ptr(), tail.len());
    }
}

/// # Safety
/// `into` must have room for `bytes`, apart from them.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_past_cache(bytes: &[u8], into: *mut u8) {
    // SAFETY: the caller's.
    unsafe { into.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
}
