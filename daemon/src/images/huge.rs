//! Huge pages for images on tmpfs, where one costs a fraction of 512 small ones to fill, read and
//! free.
//!
//! Few machines mount tmpfs with them, but since Linux 6.1 a process may ask for one. That can fail,
//! or take long where memory is fragmented, so the daemon asks only while it gains by them.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::time::Instant;

use mayfly_protocol::limits::{BLOCK_BYTES, PAIR_BYTES};
use nix::fcntl::{FallocateFlags, fallocate};

use crate::raw;

/// About what small pages add to the life of a pair of chunks.
const GAIN_US: i64 = 1000;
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
    pub(super) fn try_if_due(&self, allocate: impl FnOnce() -> io::Result<()>) {
        let (balance_us, began) = (self.balance_us.get(), Instant::now());
        let gain_us = match (balance_us >= 0).then(allocate) {
            Some(Ok(())) => GAIN_US - began.elapsed().as_micros() as i64,
            Some(Err(_)) => -(began.elapsed().as_micros() as i64).max(GAIN_US),
            None => ALLOWANCE_US,
        };
        self.balance_us.set((balance_us + gain_us).min(BALANCE_US_MAX));
    }
}

/// Puts a huge page at `start`. The image's bytes stay, but it may grow to the end of the page.
pub(super) fn allocate(image: &File, start: u64) -> io::Result<()> {
    let last_block = start + PAIR_BYTES - BLOCK_BYTES;
    fallocate(image, FallocateFlags::empty(), last_block as i64, BLOCK_BYTES as i64)?;
    const { assert!(PAIR_BYTES as usize == raw::HUGE_PAGE_BYTES) };
    raw::collapse(image, start)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};
    use std::time::Duration;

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
        let image = tempfile::tempfile_in("/dev/shm").unwrap();
        let mut expected = vec![0; 2 * PAIR_BYTES as usize];
        for offset in [PAIR_BYTES - 2, 2 * PAIR_BYTES - 100] {
            image.write_all_at(b"kept", offset).unwrap();
            expected[offset as usize..][..4].copy_from_slice(b"kept");
        }
        set_thp_disable(true).unwrap();
        match allocate(&image, PAIR_BYTES) {
            Ok(()) => {
                assert_eq!(image.metadata().unwrap().blocks() * 512, PAIR_BYTES + BLOCK_BYTES)
            }
            // Memory may be short, but the request must be one that the kernel takes.
            Err(error) => assert!(error.raw_os_error() != Some(libc::EINVAL) || !kernel_has_them()),
        }
        assert!(raw::read_up_to(&image, 0, expected.len() + 1).unwrap() == expected);
        assert_eq!(get_thp_disable(), Ok(true));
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
