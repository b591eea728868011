//! Spreads inode ids over the rows of a table in shared memory.

/// The row for `key`, by the top bits of a product: only those depend on an id's owner.
pub(crate) fn spread(key: u64, rows: usize) -> usize {
    ((u128::from(key.wrapping_mul(0x9e37_79b9_7f4a_7c15)) * rows as u128) >> 64) as usize
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Ino, Partition};

    const ROWS: usize = 1 << 15;

    #[test]
    fn the_files_of_many_owners_seldom_share_a_row() {
        for owners in [1, 2, 16, 128, 1250] {
            let (mut taken, files) = ([false; ROWS], ROWS / 8);
            let ino =
                |file: usize| Ino::new(Partition((file % owners) as u16), (file / owners) as u64);
            let mut take = |file| core::mem::replace(&mut taken[spread(ino(file).0, ROWS)], true);
            let shared = (0..files).filter(|file| take(*file)).count();
            assert!(shared < files / 8, "{shared} with {owners} owners");
        }
    }
}
