//! What a `no_std` shared library has to bring itself: a panic handler and an allocator. The
//! memory routines that the compiler calls are in `arch`.
//!
//! `build.rs` turns on the `standalone` feature. Without it (unit tests, clippy, a workspace
//! build) the crate borrows all three from `std`, and the result is not fit to be preloaded.

#[cfg(any(test, not(feature = "standalone")))]
extern crate std;

#[cfg(all(not(test), feature = "standalone"))]
mod standalone {
    use core::alloc::{GlobalAlloc, Layout};
    use core::fmt::Write;
    use core::ptr;

    use mayfly_patcher::arch::{page_bytes, syscall};

    /// Gives each allocation a mapping of its own. That is slow, but it has no lock and no state,
    /// so it is sound in a signal handler and after a fork. It is meant for the few vectors that
    /// planning a patch needs, not for the path of a system call.
    struct Mappings;

    #[global_allocator]
    static ALLOCATOR: Mappings = Mappings;

    fn address_or_null(result: isize) -> *mut u8 {
        if result < 0 { ptr::null_mut() } else { result as *mut u8 }
    }

    // SAFETY: every block is a private, page-aligned mapping of at least the size asked for.
    unsafe impl GlobalAlloc for Mappings {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            if layout.align() > page_bytes() {
                return ptr::null_mut();
            }
            let protection = (libc::PROT_READ | libc::PROT_WRITE) as usize;
            let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as usize;
            let args = [0, layout.size(), protection, flags, usize::MAX, 0];
            // SAFETY: a new anonymous mapping touches no existing memory.
            address_or_null(unsafe { syscall(libc::SYS_mmap, args) })
        }

        unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
            // SAFETY: the caller's promise is the same, and fresh pages are zero.
            unsafe { self.alloc(layout) }
        }

        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            // SAFETY: the caller gives up a mapping that `alloc` made.
            unsafe { syscall(libc::SYS_munmap, [block as usize, layout.size(), 0, 0, 0, 0]) };
        }

        unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
            if size.div_ceil(page_bytes()) == layout.size().div_ceil(page_bytes()) {
                return block;
            }
            let args = [block as usize, layout.size(), size, libc::MREMAP_MAYMOVE as usize, 0, 0];
            // SAFETY: the caller owns the mapping and expects that it may move.
            address_or_null(unsafe { syscall(libc::SYS_mremap, args) })
        }
    }

    struct StandardError;

    impl Write for StandardError {
        fn write_str(&mut self, text: &str) -> core::fmt::Result {
            // SAFETY: the kernel only reads the text.
            unsafe { syscall(libc::SYS_write, [2, text.as_ptr() as usize, text.len(), 0, 0, 0]) };
            Ok(())
        }
    }

    /// A panic is a bug in the shim. Going on could give the program wrong bytes, so it stops.
    #[panic_handler]
    fn panic(info: &core::panic::PanicInfo) -> ! {
        let _ = writeln!(StandardError, "mayfly: a bug in the shim stops this program: {info}");
        loop {
            // SAFETY: none of these calls touches memory.
            unsafe {
                let process = syscall(libc::SYS_getpid, [0; 6]) as usize;
                syscall(libc::SYS_kill, [process, libc::SIGABRT as usize, 0, 0, 0, 0]);
                syscall(libc::SYS_exit_group, [128 + libc::SIGABRT as usize, 0, 0, 0, 0, 0]);
            }
        }
    }

    // Names libc as a dependency even when the `libc` crate leaves that to `std`.
    #[link(name = "c")]
    unsafe extern "C" {}
}
