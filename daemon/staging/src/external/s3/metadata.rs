//! An object's attributes, and the size of its parts.
//!
//! An object carries its mode and time in `x-amz-meta-mode` and `x-amz-meta-mtime`, as s3fs and
//! rclone write them. A symbolic link is an object that holds its target.

use chrono::{DateTime, Utc};
use mayfly_protocol::Kind;
use mayfly_server::api::Stat;
use object_store::{Attribute, Attributes, GetResult};

const MODE: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("mode"));
const MTIME: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("mtime"));

pub(super) fn stat_of(object: &GetResult) -> Stat {
    let meta = &object.meta;
    let mut stat = object_stat(meta.size, meta.last_modified, meta.e_tag.clone());
    let mode = object.attributes.get(&MODE).and_then(|mode| parse_mode(mode));
    let mtime_ns = object.attributes.get(&MTIME).and_then(|mtime| parse_time(mtime));
    stat.mode = mode.unwrap_or(stat.mode);
    stat.mtime_ns = mtime_ns.unwrap_or(stat.mtime_ns);
    stat
}

pub(crate) fn metadata(mode: u32, mtime_ns: i64) -> Attributes {
    let (sign, magnitude) = (if mtime_ns < 0 { "-" } else { "" }, mtime_ns.unsigned_abs());
    let mtime = format!("{sign}{}.{:09}", magnitude / 1_000_000_000, magnitude % 1_000_000_000);
    Attributes::from_iter([(MODE, mode.to_string()), (MTIME, mtime)])
}

/// Takes the mode of a file or link. Whoever can write a bucket does not get to set user ids.
fn parse_mode(text: &str) -> Option<u32> {
    // s3fs writes it in decimal, which takes five digits. rclone writes it in octal, which takes six.
    let mode = u32::from_str_radix(text, if text.len() > 5 { 8 } else { 10 })
        .ok()
        .filter(|mode| *mode <= 0xffff)?;
    matches!(Kind::of(mode), Kind::File | Kind::Symlink).then_some(mode & !0o7000)
}

fn parse_time(text: &str) -> Option<i64> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    format!("{seconds}{fraction:0<9.9}").parse().ok()
}

pub(super) fn object_stat(size: u64, modified: DateTime<Utc>, tag: Option<String>) -> Stat {
    // Listings have milliseconds and headers do not; both must give the same time.
    let mtime_ns = modified.timestamp().saturating_mul(1_000_000_000);
    let mode = libc::S_IFREG | 0o644;
    Stat { mode, links: 1, size, allocated: size, mtime_ns, ctime_ns: mtime_ns, inode: 0, tag }
}

const PARTS_MAX: u64 = 10_000;
const PART_BYTES_MIN: u64 = 16 << 20;
const PART_BYTES_MAX: u64 = 5 << 30;

/// The size of all parts but the last of an object of `size` bytes.
pub(crate) fn part_bytes(size: u64) -> u64 {
    size.div_ceil(PARTS_MAX).next_multiple_of(1 << 20).clamp(PART_BYTES_MIN, PART_BYTES_MAX)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {

        #[test]
        fn parts_stay_within_the_limits_of_s3(size in 0..=mayfly_protocol::limits::FILE_BYTES_MAX) {
            let part = part_bytes(size);
            prop_assert!((5 << 20..=5 << 30).contains(&part));
            prop_assert!(size.div_ceil(part) <= 10_000);
        }

        #[test]
        fn times_survive_as_metadata(mtime_ns: i64) {
            prop_assert_eq!(parse_time(metadata(0, mtime_ns).get(&MTIME).unwrap()), Some(mtime_ns));
        }
    }
}
