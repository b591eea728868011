//! Slurm's notation for lists of hosts: `node[01-03,7],gpu-[1-2]-[3-4]`.
//!
//! A node's rank is its place in the list, so the order is Slurm's, and no name is dropped.

use anyhow::{Context, Result, ensure};
use mayfly_protocol::limits::NODES_MAX;

const NAME_BYTES_MAX: usize = 255;

/// Splits a list at the commas and spaces that are outside brackets.
pub(crate) fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let separates = move |letter: char| {
        inside = (inside || letter == '[') && letter != ']';
        !inside && (letter == ',' || letter.is_whitespace())
    };
    list.split(separates).filter(|item| !item.is_empty())
}

/// The names in a list.
pub(crate) fn expand(list: &str) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    for item in items(list) {
        hosts.extend(expand_item(item).with_context(|| format!("cannot read the hosts {item:?}"))?);
        check_count(hosts.len())?;
    }
    ensure!(!hosts.is_empty(), "the list of hosts is empty");
    Ok(hosts)
}

fn check_count(count: usize) -> Result<()> {
    ensure!(count <= NODES_MAX, "there are more than {NODES_MAX} hosts");
    Ok(())
}

fn expand_item(mut rest: &str) -> Result<Vec<String>> {
    let mut names = vec![String::new()];
    while !rest.is_empty() {
        let (endings, after) = match rest.strip_prefix('[') {
            Some(inside) => {
                let (ranges, after) = inside.split_once(']').context("a [ is not closed")?;
                (expand_ranges(ranges)?, after)
            }
            None => {
                let (text, after) = rest.split_at(rest.find('[').unwrap_or(rest.len()));
                ensure!(!text.contains(']'), "a ] has no [");
                (vec![text.to_owned()], after)
            }
        };
        check_count(names.len() * endings.len())?;
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        ensure!(longest(&names) + longest(&endings) <= NAME_BYTES_MAX, "a name is too long");
        names = names
            .iter()
            .flat_map(|name| endings.iter().map(move |end| name.clone() + end))
            .collect();
        rest = after;
    }
    Ok(names)
}

fn expand_ranges(ranges: &str) -> Result<Vec<String>> {
    let number = |text: &str| {
        let digits = text.len() <= NAME_BYTES_MAX && text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse::<u64>()
            .ok()
            .filter(|_| digits)
            .with_context(|| format!("{text:?} is no number"))
    };
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (low, high, width) = (number(first)?, number(last)?, first.len());
        ensure!(low <= high, "the range {range} runs backwards");
        numbers.extend((low..=high).take(NODES_MAX + 1).map(|number| format!("{number:0width$}")));
        check_count(numbers.len())?;
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    #[test]
    fn names_keep_their_order_and_padding() {
        let hosts = expand("node[01-03,7],gpu-[1-2]-[3-4],b,a,n[9-10]-ib,b").unwrap().join(" ");
        let expected =
            "node01 node02 node03 node7 gpu-1-3 gpu-1-4 gpu-2-3 gpu-2-4 b a n9-ib n10-ib b";
        assert_eq!(hosts, expected);
    }

    #[test]
    fn what_is_no_list_is_refused() {
        let huge = ["n[0-18446744073709551615]", "n[1-99][1-99]", "n[1-5000],m[1-5000]"];
        for list in ["", ",", "n[", "n]", "n[]", "n[a]", "n[3-1]", "n[1-]", "n[[1]]", "n[+1]"]
            .iter()
            .chain(&huge)
        {
            assert!(expand(list).is_err(), "{list}");
        }
    }

    proptest! {
        #![proptest_config(seeded::cases(2000))]

        #[test]
        fn any_text_gives_sound_names_or_an_error(list in r"(\PC|[\[\]0-9,n-]{1,4}|\[[0-9]{1,3}-[0-9]{1,3}\]){0,8}") {
            if let Ok(hosts) = expand(&list) {
                prop_assert!(hosts.len() <= NODES_MAX);
                prop_assert!(hosts.iter().all(|host| !host.is_empty() && !host.contains(['[', ']', ','])));
                prop_assert_eq!(expand(&hosts.join(",")).unwrap(), hosts);
            }
        }
    }
}
