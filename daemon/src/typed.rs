//! Files that people type: they read the same however an editor has saved them.

/// The text in UTF-8 or UTF-16, with no byte-order mark, plain spaces and Unix line ends.
///
/// A stray byte becomes U+FFFD, so a comment in another encoding does no harm.
pub fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().map(|pair| unit(*pair)).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    text.replace('\u{a0}', " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let plain = "[café]\nkey = 1\n";
        let marked = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        for bytes in [
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            marked.into_bytes(),
            plain.replace('\n', "\r").replace(' ', "\u{a0}").into_bytes(),
        ] {
            assert_eq!(decode(&bytes), plain);
        }
    }
}
