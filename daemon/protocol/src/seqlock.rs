//! A record that one writer replaces and any number of processes read without waiting.

use core::sync::atomic::{AtomicU64, Ordering, fence};

#[repr(C)]
pub(crate) struct Seqlock<const N: usize> {
    /// Odd while the words are changing.
    sequence: AtomicU64,
    words: [AtomicU64; N],
}

impl<const N: usize> Seqlock<N> {
    /// The first word alone: enough to choose a record, not to trust it.
    pub(crate) fn key(&self) -> u64 {
        self.words[0].load(Ordering::Relaxed)
    }

    /// The words, or `None` if the writer is at work.
    pub(crate) fn read(&self) -> Option<[u64; N]> {
        let before = self.sequence.load(Ordering::SeqCst);
        let words = core::array::from_fn(|index| self.words[index].load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        (before & 1 == 0 && self.sequence.load(Ordering::Relaxed) == before).then_some(words)
    }

    pub(crate) fn write(&self, words: [u64; N]) {
        let changing = self.sequence.load(Ordering::Relaxed) | 1;
        self.sequence.store(changing, Ordering::Relaxed);
        fence(Ordering::Release);
        for (word, value) in self.words.iter().zip(words) {
            word.store(value, Ordering::Relaxed);
        }
        self.sequence.store(changing.wrapping_add(1), Ordering::SeqCst);
    }
}
