//! Huge pages for files on tmpfs, where one costs a fraction of 512 small ones to fill, read and
//! free.
//!
//! Few machines mount tmpfs with them, but since Linux 6.1 a process may ask for one. That can fail,
//! or take long where memory is fragmented, so the daemon asks only while it gains by them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mayfly_base::clock::thread_time;
use mayfly_protocol::limits::{BLOCK_BYTES, PAIR_BYTES};
use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::prctl::{get_thp_disable, set_thp_disable};
use nix::unistd::{SysconfVar, sysconf};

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
    balance_us: AtomicI64,
}

impl HugePages {
    /// Has `allocate` try for one, unless that has not paid.
    pub(super) fn try_if_due<T>(&self, allocate: impl FnOnce() -> io::Result<T>) -> Option<T> {
        let balance_us = self.balance_us.load(Relaxed);
        if balance_us < 0 {
            self.balance_us.fetch_add(ALLOWANCE_US, Relaxed);
            return None;
        }
        let (began, worked_before) = (Instant::now(), thread_time());
        let page = allocate();
        let worked = thread_time().saturating_sub(worked_before);
        let took_us = began.elapsed().min(worked + WAIT_MAX).as_micros() as i64;
        let gain_us = if page.is_ok() { GAIN_US - took_us } else { -took_us.max(GAIN_US) };
        self.balance_us.store((balance_us + gain_us).min(BALANCE_US_MAX), Relaxed);
        page.ok()
    }
}

/// Puts the pair of chunks at `offset` in one huge page. Its bytes stay, and the file grows to its end.
pub(super) fn allocate(file: &File, offset: u64) -> io::Result<()> {
    const MADV_COLLAPSE: i32 = 25;
    const BYTES: usize = PAIR_BYTES as usize;
    /// The daemon keeps huge pages off for the sake of its heap, and that holds for all its threads.
    static SETTING: Mutex<()> = Mutex::new(());

    // A huge page is what one page of 8-byte entries maps. With larger pages, that is 32 MiB or more.
    if sysconf(SysconfVar::PAGE_SIZE)?.is_none_or(|page| page / 8 * page != BYTES as i64) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // The kernel collapses nothing that is all a hole.
    let last_block = offset + PAIR_BYTES - BLOCK_BYTES;
    fallocate(file, FallocateFlags::empty(), last_block as i64, BLOCK_BYTES as i64)?;
    // The address must be aligned as the offset is, which the kernel sees to only on some mounts.
    let area = MmapRaw::from(MmapOptions::new().len(2 * BYTES).map_anon()?);
    let page = area.as_mut_ptr().map_addr(|address| address.next_multiple_of(BYTES)).cast();
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
    // SAFETY: the mapping replaces a part of `area`, which nothing reads, and goes with it.
    if unsafe { libc::mmap(page, BYTES, access, flags, file.as_raw_fd(), offset as i64) } != page {
        return Err(io::Error::last_os_error());
    }
    let _turn = SETTING.lock();
    let were_off = get_thp_disable()?;
    set_thp_disable(false)?;
    // SAFETY: this advice changes neither content nor access.
    let collapsed = nix::Error::result(unsafe { libc::madvise(page, BYTES, MADV_COLLAPSE) });
    set_thp_disable(were_off)?;
    Ok(collapsed.map(drop)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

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
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        let mut expected = vec![0; 2 * PAIR_BYTES as usize];
        for offset in [PAIR_BYTES - 2, 2 * PAIR_BYTES - 100] {
            file.write_all_at(b"kept", offset).unwrap();
            expected[offset as usize..][..4].copy_from_slice(b"kept");
        }
        set_thp_disable(true).unwrap();
        match allocate(&file, PAIR_BYTES) {
            Ok(_) => {
                assert_eq!(file.metadata().unwrap().blocks() * 512, PAIR_BYTES + BLOCK_BYTES)
            }
            // Memory may be short, but the request must be one that the kernel takes.
            Err(error) => assert!(error.raw_os_error() != Some(libc::EINVAL) || !kernel_has_them()),
        }
        assert!(mayfly_base::io::read_up_to(&file, 0, expected.len() + 1).unwrap() == expected);
        assert_eq!(get_thp_disable(), Ok(true));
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
