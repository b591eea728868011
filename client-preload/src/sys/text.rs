//! Paths and lines, put together without a heap.

use core::ffi::CStr;
use core::ops::Deref;

use mayfly_protocol::Errno;
use mayfly_protocol::limits::PATH_BYTES_MAX;

use super::kernel::Result;
use super::temp_buffer::TempBuffer;

/// A path or a line that is being put together. A zero always follows it.
pub(crate) struct Text {
    block: TempBuffer,
    length: usize,
}

impl Text {
    /// Space for a path with a link's target spliced in.
    const BYTES_MAX: usize = 2 * (PATH_BYTES_MAX + 1);

    pub(crate) fn of(parts: &[&[u8]]) -> Result<Text> {
        let mut text = Text { block: TempBuffer::take(Text::BYTES_MAX + 1)?, length: 0 };
        text.truncate(0);
        parts.iter().try_for_each(|part| text.push(part))?;
        Ok(text)
    }

    /// The bytes that `fill` writes and counts.
    pub(crate) fn filled(fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<Text> {
        let mut text = Text::of(&[])?;
        text.length = fill(&mut text.block[..Text::BYTES_MAX])?;
        text.truncate(text.length);
        Ok(text)
    }

    /// `prefix` and a number, as in `/proc/self/fd/3`.
    pub(crate) fn numbered(prefix: &[u8], number: u64) -> Result<Text> {
        let mut text = Text::of(&[prefix])?;
        text.push_number(number, 10, 1)?;
        Ok(text)
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) -> Result<()> {
        let end = self.length + bytes.len();
        if end > Text::BYTES_MAX {
            return Err(Errno::ENAMETOOLONG);
        }
        self.block[self.length..end].copy_from_slice(bytes);
        self.block[end] = 0;
        self.length = end;
        Ok(())
    }

    pub(crate) fn push_number(&mut self, number: u64, base: u64, digits_min: u32) -> Result<()> {
        let digits = number.checked_ilog(base).map_or(1, |log| log + 1).max(digits_min);
        (0..digits).rev().try_for_each(|place| {
            self.push(&[b"0123456789abcdef"[(number / base.pow(place) % base) as usize]])
        })
    }

    pub(crate) fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
        self.block[self.length] = 0;
    }

    /// The text up to its first zero.
    pub(crate) fn c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.block).unwrap_or_default()
    }
}

impl Deref for Text {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.block[..self.length]
    }
}

pub(crate) fn parse_decimal(digits: &[u8]) -> Option<u64> {
    core::str::from_utf8(digits).ok()?.parse().ok()
}

/// Splits a path into its directory and its last component.
pub(crate) fn split_path(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

/// The position of the first byte from `from` on that is no slash.
pub(crate) fn skip_slashes(path: &[u8], from: usize) -> usize {
    from + path[from..].iter().take_while(|&&byte| byte == b'/').count()
}

/// The components of a path, each with the position of its end.
pub(crate) fn components(path: &[u8]) -> impl Iterator<Item = (&[u8], usize)> {
    let mut next = 0;
    let with_end = move |name: &[u8]| {
        next += name.len() + 1;
        next - 1
    };
    let names = || path.split(|&byte| byte == b'/');
    names().zip(names().map(with_end)).filter(|(name, _)| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_written_in_full() {
        let mut text = Text::numbered(b"fd/", 0).unwrap();
        text.push_number(0xaf, 16, 16).unwrap();
        text.push_number(u64::MAX, 10, 1).unwrap();
        assert_eq!(text.c_str(), c"fd/000000000000000af18446744073709551615");
    }

    #[test]
    fn too_long_a_text_is_refused() {
        let half = [b'x'; Text::BYTES_MAX / 2];
        assert!(Text::of(&[&half, &half]).is_ok());
        assert_eq!(Text::of(&[&half, &half, b"x"]).err(), Some(Errno::ENAMETOOLONG));
    }
}
