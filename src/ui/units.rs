//! Sizes and durations, as people type and read them.

use std::time::Duration;

pub(crate) use mayfly_staging::human_bytes as size;

const SIZE_PREFIXES: [char; 5] = ['k', 'm', 'g', 't', 'p'];
/// Longer than any job, and short enough to add to a clock.
const DURATION_MAX: Duration = Duration::from_secs(366 * 24 * 3600);

/// Reads `500G`, `500 GiB`, `1.5t` or `4096`. Every unit is a power of 1024, as in Slurm.
pub(crate) fn parse_size(text: &str) -> Result<u64, String> {
    let wrong = || format!("{text:?} is not a size; write it like 500M, 1.5G or 2 TiB");
    let (number, unit) = split_number(text).ok_or_else(wrong)?;
    let mut letters = unit.chars();
    let power = match (letters.next(), letters.as_str()) {
        (None | Some('b'), "") => 0,
        (Some(prefix), "" | "b" | "i" | "ib") => {
            1 + SIZE_PREFIXES.iter().position(|known| *known == prefix).ok_or_else(wrong)?
        }
        _ => return Err(wrong()),
    };
    let bytes = number * 1024f64.powi(power as i32);
    if bytes >= i64::MAX as f64 { Err(wrong()) } else { Ok(bytes as u64) }
}

/// Reads `30s`, `10 min`, `1.5h` or `500ms`. A bare number is seconds.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    let wrong = || format!("{text:?} is not a duration; write it like 30s, 10m or 2h");
    let (number, unit) = split_number(text).ok_or_else(wrong)?;
    let unit_s = match unit.as_str() {
        "ms" => 0.001,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 24.0 * 3600.0,
        _ => return Err(wrong()),
    };
    Duration::try_from_secs_f64(number * unit_s)
        .ok()
        .filter(|duration| !duration.is_zero() && *duration <= DURATION_MAX)
        .ok_or_else(wrong)
}

/// Splits off a plain decimal number, and returns the rest in lower case.
fn split_number(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..digits].parse().ok()?, text[digits..].trim().to_lowercase()))
}

pub(crate) fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 => format!("{:.1} s", duration.as_secs_f64()),
        seconds @ 10..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds if seconds % 3600 == 0 => format!("{} h", seconds / 3600),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

/// A size for a column: `1.5G`, `102M`.
pub(crate) fn short_size(bytes: u64) -> String {
    shortened(bytes, 1024.0, ["", "K", "M", "G", "T", "P", "E"])
}

/// A number for a column: `1.5k`, `102M`.
pub(crate) fn short_number(number: u64) -> String {
    shortened(number, 1000.0, ["", "k", "M", "G", "T", "P", "E"])
}

fn shortened(number: u64, base: f64, prefixes: [&str; 7]) -> String {
    let (mut value, mut power) = (number as f64, 0);
    while value >= 999.5 {
        (value, power) = (value / base, power + 1);
    }
    format!("{value:.*}{}", usize::from(power > 0 && value < 9.95), prefixes[power])
}

/// A time that may be far under a second, or unknown: `35 µs`, `1.2 ms`, `-`.
pub(crate) fn latency(seconds: Option<f64>) -> String {
    match seconds {
        None => "-".to_owned(),
        Some(0.0) => "0 s".to_owned(),
        Some(seconds @ ..0.000_999_5) => format!("{:.0} µs", seconds * 1e6),
        Some(seconds @ ..0.009_95) => format!("{:.1} ms", seconds * 1e3),
        Some(seconds @ ..0.999_5) => format!("{:.0} ms", seconds * 1e3),
        Some(seconds) => duration(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
    }
}

pub(crate) fn percent(share: Option<f64>) -> String {
    share.map_or("-".to_owned(), |share| format!("{:.0}%", share * 100.0))
}

/// Writes a count with its noun: `1 file`, `2 files`.
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_the_same_however_they_are_spelt() {
        for text in ["500G", "500g", "500 GiB", "500GB", " 500\u{a0}gib ", "500Gi", "512000M"] {
            assert_eq!(parse_size(text), Ok(500 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5K"), Ok(1536));
        assert_eq!(parse_size("4096"), Ok(4096));
        for text in ["", "G", "-1G", "1,5G", "1e3", "5X", "5 Gigs", "1.2.3", "99999999P", "nan"] {
            assert!(parse_size(text).is_err_and(|error| error.contains(text)), "{text}");
        }
    }

    #[test]
    fn a_figure_fits_its_column() {
        let sizes = [0, 999, 1000, 1536, 10_200, 102 << 20, u64::MAX].map(short_size);
        assert_eq!(sizes, ["0", "999", "1.0K", "1.5K", "10K", "102M", "16E"]);
        let times = [0.000_035, 0.000_999_9, 0.25, 0.999_9].map(Some).map(latency);
        assert_eq!(times, ["35 µs", "1.0 ms", "250 ms", "1.0 s"]);
    }

    #[test]
    fn durations_read_the_same_however_they_are_spelt() {
        for text in ["120", "120s", "2m", "2 MIN", "120000ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(120)), "{text}");
        }
        for text in ["", "0", "-1", "2:00", "1 fortnight", "99999999999999999999h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
