//! Huge pages for images on tmpfs, where one costs a fraction of 512 small ones to fill, read and
//! free.
//!
//! Few machines mount tmpfs with them, but since Linux 6.1 a process may ask for one. That can fail,
//! or take long where memory is fragmented, so the daemon asks only while it gains by them.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use mayfly_protocol::limits::{BLOCK_BYTES, PAIR_BYTES};
use nix::fcntl::{FallocateFlags, fallocate};

use crate::clock::thread_time;
use crate::raw::{self, HugePage};

/// About what small pages add to the life of a pair of chunks.
const GAIN_US: i64 = 1200;
/// A try waits for every processor. But a longer wait is mostly for its own, which a virtual machine
/// may lose for tens of milliseconds, whatever it is doing.
const WAIT_MAX: Duration = Duration::from_micros(2 * GAIN_US as u64);
/// What each pair in small pages sets aside for another try.
const ALLOWANCE_US: i64 = 20;
/// Gains excuse a few tries in which the daemon was preempted, and no more.
const BALANCE_US_MAX: i64 = 20_000;

/// The time that huge pages have saved of late, or lost.
#[derive(Default)]
pub(super) struct HugePages {
    balance_us: Cell<i64>,
}

impl HugePages {
    /// Has `allocate` try for one, unless that has not paid.
    pub(super) fn try_if_due<T>(&self, allocate: impl FnOnce() -> io::Result<T>) -> Option<T> {
        let balance_us = self.balance_us.get();
        if balance_us < 0 {
            self.balance_us.set(balance_us + ALLOWANCE_US);
            return None;
        }
        let (began, worked_before) = (Instant::now(), thread_time());
        let page = allocate();
        let worked = thread_time().saturating_sub(worked_before);
        let took_us = began.elapsed().min(worked + WAIT_MAX).as_micros() as i64;
        let gain_us = if page.is_ok() { GAIN_US - took_us } else { -took_us.max(GAIN_US) };
        self.balance_us.set((balance_us + gain_us).min(BALANCE_US_MAX));
        page.ok()
    }
}

/// A pair of chunks in a huge page, for a caller that fills it without an `await` in between.
///
/// `write` would look the page up and lock it for each block, and take half as long again.
pub(crate) struct OpenPair {
    image: Rc<File>,
    start: u64,
    page: HugePage,
}

impl OpenPair {
    /// Puts a huge page at `start`. The image's bytes stay, but it may grow to the end of the page.
    pub(super) fn allocate(image: Rc<File>, start: u64) -> io::Result<OpenPair> {
        const { assert!(PAIR_BYTES as usize == raw::HUGE_PAGE_BYTES) };
        let last_block = start + PAIR_BYTES - BLOCK_BYTES;
        fallocate(&image, FallocateFlags::empty(), last_block as i64, BLOCK_BYTES as i64)?;
        Ok(OpenPair { page: HugePage::make(&image, start)?, image, start })
    }

    /// Writes `bytes` at `offset` of `image`, and returns false if that is not within this pair.
    pub(crate) fn write(&self, image: &File, offset: u64, bytes: &[u8]) -> bool {
        std::ptr::eq(image, &*self.image)
            && offset
                .checked_sub(self.start)
                .is_some_and(|place| self.page.write(place as usize, bytes))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use nix::sys::prctl::{get_thp_disable, set_thp_disable};

    use super::*;

    fn kernel_has_them() -> bool {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let release = read("/proc/sys/kernel/osrelease");
        let version: Vec<u32> = release.split('.').map_while(|part| part.parse().ok()).collect();
        let setting = read("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
        let size = read("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        version >= vec![6, 1] && !setting.contains("[deny]") && size.trim() == "2097152"
    }

    #[test]
    fn a_huge_page_changes_no_byte_and_leaves_them_off_for_the_heap() {
        let image = Rc::new(tempfile::tempfile_in("/dev/shm").unwrap());
        let mut expected = vec![0; 2 * PAIR_BYTES as usize];
        for offset in [PAIR_BYTES - 2, 2 * PAIR_BYTES - 100] {
            image.write_all_at(b"kept", offset).unwrap();
            expected[offset as usize..][..4].copy_from_slice(b"kept");
        }
        set_thp_disable(true).unwrap();
        match OpenPair::allocate(image.clone(), PAIR_BYTES) {
            Ok(_) => {
                assert_eq!(image.metadata().unwrap().blocks() * 512, PAIR_BYTES + BLOCK_BYTES)
            }
            // Memory may be short, but the request must be one that the kernel takes.
            Err(error) => assert!(error.raw_os_error() != Some(libc::EINVAL) || !kernel_has_them()),
        }
        assert!(raw::read_up_to(&image, 0, expected.len() + 1).unwrap() == expected);
        assert_eq!(get_thp_disable(), Ok(true));
    }

    #[test]
    fn a_pair_takes_writes_of_any_shape_and_none_that_lie_elsewhere() {
        let [image, other] = [(); 2].map(|()| Rc::new(tempfile::tempfile_in("/dev/shm").unwrap()));
        let Some(pair) = (0..10).find_map(|_| OpenPair::allocate(image.clone(), PAIR_BYTES).ok())
        else {
            assert!(std::env::var_os("CI").is_none() || !kernel_has_them(), "no huge page");
            return eprintln!("skipped: the kernel has given no huge page");
        };
        let mut expected = vec![0; 2 * PAIR_BYTES as usize];
        let bytes = Vec::from_iter((0..PAIR_BYTES).map(|index| (index % 251) as u8 + 1));
        let mut offset = PAIR_BYTES as usize;
        for length in (0..200).chain([4096, 47_008, 1 << 20]) {
            let part = &bytes[length % 67..][..length];
            assert!(pair.write(&image, offset as u64, part));
            expected[offset..][..length].copy_from_slice(part);
            offset += length + 1;
        }
        assert!(pair.write(&image, 2 * PAIR_BYTES - 65, &[7; 65]));
        expected[2 * PAIR_BYTES as usize - 65..].fill(7);
        for (file, offset) in
            [(&image, PAIR_BYTES - 1), (&image, 2 * PAIR_BYTES - 1), (&other, PAIR_BYTES)]
        {
            assert!(!pair.write(file, offset, b"no"));
        }
        assert!(raw::read_up_to(&image, 0, expected.len() + 1).unwrap() == expected);
    }

    #[test]
    fn one_long_wait_does_not_end_the_tries() {
        let pages = HugePages { balance_us: BALANCE_US_MAX.into() };
        pages.try_if_due(|| {
            std::thread::sleep(Duration::from_micros(2 * BALANCE_US_MAX as u64));
            Ok(())
        });
        assert_eq!(pages.try_if_due(|| Ok(7)), Some(7));
    }

    #[test]
    fn tries_that_fail_or_are_slow_become_rare_but_do_not_end() {
        let slow = || {
            std::thread::sleep(Duration::from_micros(2 * GAIN_US as u64));
            Ok(())
        };
        let outcomes: [fn() -> io::Result<()>; 2] =
            [|| Err(io::ErrorKind::OutOfMemory.into()), slow];
        for outcome in outcomes {
            let (pages, mut tries, mut pairs) = (HugePages::default(), 0, 0);
            while tries < 3 && pairs < 1_000_000 {
                pairs += 1;
                pages.try_if_due(|| {
                    tries += 1;
                    outcome()
                });
            }
            assert!(tries == 3 && pairs > 2 * GAIN_US / ALLOWANCE_US);
        }
    }
}
