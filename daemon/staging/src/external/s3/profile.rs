//! One profile of an AWS settings file.

use anyhow::{Context, bail};
use configparser::ini::Ini;
use std::collections::BTreeMap;
use std::path::Path;

pub(super) fn read_profile(path: &Path, profile: &str) -> anyhow::Result<BTreeMap<String, String>> {
    std::fs::read(path)
        .map_err(anyhow::Error::from)
        .and_then(|bytes| parse_profile(&bytes, profile))
        .with_context(|| format!("cannot read the S3 credentials in {}", path.display()))
}

/// Takes one profile of an AWS settings file, and any `NAME=value` lines above the first profile.
fn parse_profile(bytes: &[u8], profile: &str) -> anyhow::Result<BTreeMap<String, String>> {
    let (text, mut syntax) = (mayfly_base::typed::decode(bytes), Ini::new_cs().defaults());
    syntax.default_section = profile.into();
    // A secret may hold `:`, `#` and `;`.
    (syntax.delimiters, syntax.enable_inline_comments) = (vec!['='], false);
    let sections = Ini::new_from_defaults(syntax).read(text.clone()).map_err(anyhow::Error::msg)?;
    let is_wanted = |section: &str| section.trim_start_matches("profile ").trim() == profile;
    let mut settings = BTreeMap::new();
    for (name, value) in sections.iter().filter(|it| is_wanted(it.0)).flat_map(|it| it.1) {
        let Some(value) = value.as_deref().map(bare_value) else {
            // The line itself stays out of the message: it may be a secret.
            let line = 1 + text.lines().take_while(|line| line.trim() != name).count();
            bail!("line {line} is not NAME = VALUE");
        };
        let name = name.trim_start_matches("export ").trim().to_ascii_lowercase();
        if !value.is_empty() {
            settings.insert(format!("aws_{}", name.trim_start_matches("aws_")), value.into());
        }
    }
    Ok(settings)
}

/// A value without its quotes, and without a comment after it.
fn bare_value(text: &str) -> &str {
    let quoted = |quote| Some(text.strip_prefix(quote)?.split_once(quote)?.0);
    let comment = [" #", " ;", "\t#", "\t;"].iter().filter_map(|mark| text.find(mark)).min();
    quoted('"').or(quoted('\'')).unwrap_or(text[..comment.unwrap_or(text.len())].trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_is_read_with_the_lines_above_the_first_one() {
        let text = "region = mars\n[prod]\nregion = venus\nnonsense\n[profile Prod] ; live\n\
                    s3 =\n  # nested\n  endpoint_url = http://a:9\naws_session_token = a#b;c\n";
        let settings = parse_profile(text.as_bytes(), "Prod").unwrap();
        let expected = [
            ("aws_endpoint_url", "http://a:9"),
            ("aws_region", "mars"),
            ("aws_session_token", "a#b;c"),
        ];
        assert_eq!(settings, expected.map(|(name, value)| (name.into(), value.into())).into());
        let refusal = parse_profile(text.as_bytes(), "prod").unwrap_err();
        assert_eq!(refusal.to_string(), "line 4 is not NAME = VALUE");
    }
}
