//! A job's comment, with which a user asks for a file system: `mayfly` and the START options.
//!
//! Words are split and quoted as in a shell, but no shell ever sees them and nothing is run. Root
//! only looks at the first word; the rest is read with the user's own rights.

use std::ffi::OsString;
use std::iter::Peekable;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Parser;

use crate::ui::options::StartOptions;

const FIRST_WORD: &str = "mayfly";

/// The variables that a comment may use, with their values.
pub(crate) type Variables<'a> = [(&'a str, &'a str)];

#[derive(Parser)]
#[command(name = FIRST_WORD, disable_help_flag = true)]
struct Comment {
    #[arg(long)]
    nodes: Option<u16>,
    #[command(flatten)]
    options: StartOptions,
}

/// Whether the comment is meant for Mayfly. "mayfly benchmark, second try" is not.
pub(crate) fn opts_in(comment: &[u8]) -> bool {
    let mut words = comment.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let is_first =
        words.next().is_some_and(|word| word.eq_ignore_ascii_case(FIRST_WORD.as_bytes()));
    // A word processor turns "--" into a dash, which deserves an error and not silence.
    let is_option =
        |word: &[u8]| ["-", "–", "—"].iter().any(|dash| word.starts_with(dash.as_bytes()));
    let mut words = words.peekable();
    is_first && (words.peek().is_none() || words.any(is_option))
}

/// The options in a comment that [`opts_in`]; the defaults for any other.
pub(crate) fn parse(comment: &[u8], variables: &Variables, nodes: u16) -> Result<StartOptions> {
    let words = if opts_in(comment) { split(comment, variables)? } else { vec![FIRST_WORD.into()] };
    let parsed = Comment::try_parse_from(words).map_err(|error| {
        let text = error.to_string();
        let lines = text.lines().map(str::trim).take_while(|line| !line.starts_with("Usage:"));
        let lines: Vec<_> =
            lines.filter(|line| !line.is_empty() && !line.starts_with("For more")).collect();
        anyhow!("{}", lines.join(" ").trim_start_matches("error: "))
    })?;
    ensure!(parsed.options.scratch.is_empty(), "--scratch is for the site to choose; leave it out");
    ensure!(
        parsed.nodes.is_none_or(|asked| asked == nodes),
        "a job gets one daemon on each of its nodes; leave --nodes out"
    );
    Ok(parsed.options)
}

pub(crate) type Bytes<'a> = Peekable<std::iter::Copied<std::slice::Iter<'a, u8>>>;

fn split(comment: &[u8], variables: &Variables) -> Result<Vec<OsString>> {
    let mut bytes = comment.iter().copied().peekable();
    let mut words = Vec::new();
    loop {
        while bytes.next_if(u8::is_ascii_whitespace).is_some() {}
        if bytes.peek().is_none() {
            return Ok(words);
        }
        words.push(OsString::from_vec(next_word(&mut bytes, variables)?));
    }
}

fn next_word(bytes: &mut Bytes, variables: &Variables) -> Result<Vec<u8>> {
    let mut word = Vec::new();
    if bytes.next_if_eq(&b'~').is_some() {
        let is_home = bytes.peek().is_none_or(|next| *next == b'/' || next.is_ascii_whitespace());
        word.extend(if is_home { value_of("HOME", variables)? } else { "~" }.bytes());
    }
    let mut quote = None;
    while let Some(byte) = bytes.next() {
        match (quote, byte) {
            (None, _) if byte.is_ascii_whitespace() => break,
            (None, b'\'' | b'"') => quote = Some(byte),
            (Some(open), _) if byte == open => quote = None,
            (Some(b'\''), _) => word.push(byte),
            (None, b'\\') => word.push(bytes.next().context("it ends in a backslash")?),
            (_, b'\\') => word.push(bytes.next_if(|next| b"\"\\$`".contains(next)).unwrap_or(byte)),
            (_, b'$') => word.extend(expand(bytes, variables)?.bytes()),
            (_, b'`') => {
                bail!("no shell reads it, so `...` cannot work; put it in '...' if it is a name")
            }
            _ => word.push(byte),
        }
    }
    match quote {
        Some(open) => bail!("a {} is not closed", open as char),
        None => Ok(word),
    }
}

/// Reads what follows a `$`.
fn expand<'a>(bytes: &mut Bytes, variables: &'a Variables) -> Result<&'a str> {
    let braced = bytes.next_if_eq(&b'{').is_some();
    let mut name = String::new();
    while let Some(letter) = bytes.next_if(|next| next.is_ascii_alphanumeric() || *next == b'_') {
        name.push(letter.into());
    }
    ensure!(!braced || bytes.next() == Some(b'}'), "${{{name} is not closed");
    value_of(&name, variables)
}

fn value_of<'a>(name: &str, variables: &'a Variables) -> Result<&'a str> {
    variables.iter().find(|(known, _)| *known == name).map(|(_, value)| *value).with_context(|| {
        let known: Vec<_> = variables.iter().map(|(known, _)| format!("${known}")).collect();
        format!(
            "${name} has no value here, where there are only {}; write it out",
            known.join(", ")
        )
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;
    use crate::ui::output::quote;

    const VARIABLES: &Variables = &[("HOME", "/home/ada"), ("SLURM_JOB_ID", "7")];

    fn refusal(comment: &str) -> String {
        format!("{:#}", parse(comment.as_bytes(), VARIABLES, 3).unwrap_err())
    }

    #[test]
    fn only_a_request_opts_in() {
        for comment in
            ["mayfly", " Mayfly\t--copies 2", "mayfly –stage-in a b", "mayfly run --copies 2"]
        {
            assert!(opts_in(comment.as_bytes()), "{comment}");
        }
        for comment in ["", "mayflyer --x", "no mayfly --x", "mayfly paper, second try"] {
            assert!(!opts_in(comment.as_bytes()), "{comment}");
        }
    }

    #[test]
    fn words_are_split_as_a_shell_would() {
        let words =
            split(br#"a\ b 'c $d' "e\"\f" '' ~/x ~x run-${SLURM_JOB_ID}x "$HOME" ;|*"#, VARIABLES);
        let expected =
            ["a b", "c $d", r#"e"\f"#, "", "/home/ada/x", "~x", "run-7x", "/home/ada", ";|*"];
        assert_eq!(words.unwrap(), expected);
    }

    #[test]
    fn a_mistake_is_named() {
        assert!(refusal("mayfly --stage-inn a b").contains("'--stage-inn'"));
        assert!(refusal("mayfly --stage-inn a b").contains("'--stage-in'"));
        assert!(refusal("mayfly --stage-in 'a b").contains("not closed"));
        assert!(refusal("mayfly --stage-in $SCRATCH/a b").contains("$SCRATCH"));
        assert!(refusal("mayfly --stage-in $(id) b").contains("has no value"));
        assert!(refusal("mayfly --scratch /tmp").contains("--scratch"));
        assert!(refusal("mayfly --nodes 2").contains("--nodes"));
    }

    proptest! {
        #![proptest_config(seeded::cases(1000))]

        #[test]
        fn quoted_words_come_back_as_they_were(words in prop::collection::vec(any::<Vec<u8>>(), 0..5)) {
            let comment = words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(&b' ');
            let words: Vec<_> = words.into_iter().map(OsString::from_vec).collect();
            prop_assert_eq!(split(&comment, VARIABLES).unwrap(), words);
        }

        #[test]
        fn any_comment_gives_options_or_a_reason(
            rest in r#"( --stage-in| --scratch| --capacity| --copies| --help| [0-9]G?| \PC{0,3}|[ '"\\$~{}=`-]|HOME){0,10}"#
        ) {
            match parse(format!("mayfly{rest}").as_bytes(), VARIABLES, 3) {
                Ok(options) => prop_assert!(options.scratch.is_empty() && options.staging.stage_in.len() % 2 == 0),
                Err(error) => prop_assert!(!error.to_string().is_empty()),
            }
        }
    }
}
