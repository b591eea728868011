//! A set of system call numbers.

/// Linux is near 470, and keeps 512 and up for the x32 ABI.
pub(crate) const NUMBERS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Numbers([u8; NUMBERS / 8]);

impl Numbers {
    pub(crate) const NONE: Self = Self([0; NUMBERS / 8]);

    /// Never holds `rt_sigreturn`: it needs its stack as the kernel left it, and unwinders know a
    /// signal frame by the bytes of that call.
    pub(crate) fn matching(wanted: impl Fn(i64) -> bool) -> Self {
        let mut set = Self::NONE;
        for number in 0..NUMBERS {
            if number as i64 != libc::SYS_rt_sigreturn && wanted(number as i64) {
                set.0[number / 8] |= 1 << (number % 8);
            }
        }
        set
    }

    pub(crate) fn contains(&self, number: i64) -> bool {
        let number = number as usize;
        self.0.get(number / 8).is_some_and(|byte| byte >> (number % 8) & 1 != 0)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = i64> {
        (0..NUMBERS as i64).filter(|&number| self.contains(number))
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}
