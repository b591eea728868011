//! Bounds the reads and writes that one daemon has waiting on sources and destinations.

use tokio::sync::{AcquireError, Semaphore, SemaphorePermit};

/// How many can wait at once.
pub(crate) const IO_PERMITS: u32 = 64;
/// Their buffers get one part in this many of the daemon's memory.
const MEMORY_SHARE: u64 = 4;

/// Whoever holds permits waits for no others, here or on another daemon.
pub(crate) struct IoBudget {
    free: Semaphore,
    permit_bytes: u64,
}

impl IoBudget {
    pub(crate) fn new(memory_bytes: u64) -> IoBudget {
        let permit_bytes = (memory_bytes / MEMORY_SHARE / u64::from(IO_PERMITS)).max(1);
        IoBudget { free: Semaphore::new(IO_PERMITS as usize), permit_bytes }
    }

    /// Takes as many permits as a buffer of this size needs.
    pub(crate) async fn reserve(&self, bytes: u64) -> Result<SemaphorePermit<'_>, AcquireError> {
        let permits = bytes.div_ceil(self.permit_bytes).clamp(1, IO_PERMITS.into());
        self.free.acquire_many(permits as u32).await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn buffers_share_a_quarter_of_the_memory_and_a_larger_one_goes_alone() {
        let budget = IoBudget::new(64 << 20);
        let reserve = |bytes| budget.reserve(bytes).now_or_never();
        let halves = [reserve(8 << 20).unwrap(), reserve(8 << 20).unwrap()];
        assert!(reserve(0).is_none());
        drop(halves);
        assert!(reserve(1 << 30).is_some());
    }
}
