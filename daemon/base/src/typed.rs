//! Files that people type: they read the same however an editor has saved them.

/// Decodes UTF-8, or what a byte-order mark names, into text with plain spaces and Unix line ends.
///
/// A stray byte becomes U+FFFD, so a comment in another encoding does no harm.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ")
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
