//! The admin's settings: `site.toml`, and the key from which each job's secret is made.

use clap::ValueEnum;
use std::fs;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mayfly_base::typed;
use nix::unistd::Group;
use ring::hmac;
use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue};

use crate::ui::options::{
    BARRIER_DEADLINE_DEFAULT, DEADLINE_DEFAULT, Encrypt, KEEP_FOR_DEFAULT, MEMORY_DEFAULT_BYTES,
    StartOptions, parse_capacity, parse_deadline, parse_keep_for, parse_memory,
};
use crate::ui::units::{self, parse_duration};

pub(crate) const SETTINGS_FILE: &str = "site.toml";
pub(crate) const KEY_FILE: &str = "site.key";
pub(crate) const KEY_BYTES: usize = 32;

const VERSION: &str = "1";
const KEYS: &str = "version, scratch, capacity, memory, interface, host_suffix, ports, feature, \
    deadline, barrier_deadline, stage_in_deadline, stage_out_deadline, keep_for, encrypt, \
                    squeue, groups, source_rate";
/// How many ports a job's daemon tries, and its peers after it.
const PORT_CANDIDATES: u32 = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Site {
    /// One for each device, and at least one.
    pub(crate) scratch: Vec<PathBuf>,
    pub(crate) capacity_bytes: Option<u64>,
    pub(crate) memory_bytes: u64,
    pub(crate) interface: Option<String>,
    pub(crate) host_suffix: String,
    pub(crate) ports: RangeInclusive<u16>,
    pub(super) feature: String,
    pub(crate) deadline: Option<Duration>,
    pub(crate) barrier_deadline: Duration,
    pub(crate) stage_in_deadline: Duration,
    pub(crate) stage_out_deadline: Duration,
    pub(crate) keep_for: Duration,
    pub(crate) encrypt: Encrypt,
    pub(crate) squeue: PathBuf,
    /// What all nodes of a job together may read from folders in a second.
    pub(crate) source_rate_bytes: Option<u64>,
    /// Only their members get a file system, if there are any.
    pub(super) groups: Vec<String>,
}

impl Default for Site {
    fn default() -> Site {
        Site {
            scratch: Vec::new(),
            capacity_bytes: None,
            memory_bytes: MEMORY_DEFAULT_BYTES,
            interface: None,
            host_suffix: String::new(),
            ports: 27000..=27999,
            feature: "mayfly".to_owned(),
            deadline: None,
            barrier_deadline: BARRIER_DEADLINE_DEFAULT,
            stage_in_deadline: Duration::from_secs(30 * 60),
            stage_out_deadline: Duration::from_secs(30 * 60),
            keep_for: KEEP_FOR_DEFAULT,
            encrypt: Encrypt::All,
            squeue: "squeue".into(),
            source_rate_bytes: None,
            groups: Vec::new(),
        }
    }
}

impl Site {
    pub(crate) fn load(dir: &Path) -> Result<Site> {
        let path = dir.join(SETTINGS_FILE);
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Site::parse(&bytes).with_context(|| path.display().to_string())
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Site> {
        let text: String = typed::decode(bytes).lines().map(quote_bare_value).collect();
        let line_at =
            |offset: usize| 1 + text.bytes().take(offset).filter(|it| *it == b'\n').count();
        let table = DeTable::parse(&text).map_err(|error| {
            let line = line_at(error.span().map_or(0, |span| span.start));
            let shown = text.lines().nth(line - 1).unwrap_or_default().trim();
            anyhow!(
                "line {line}: cannot read {shown:?} ({}); write key = \"value\"",
                error.message()
            )
        })?;
        let mut entries: Vec<_> = table.get_ref().iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut site = Site::default();
        for (key, value) in entries {
            let text_of = |value: &DeValue| match value {
                DeValue::String(text) => Some(text.trim().to_owned()),
                DeValue::Integer(number) => Some(number.to_string()),
                _ => None,
            };
            let (line, key) = (line_at(key.span().start), key.get_ref());
            let values = match value.get_ref() {
                DeValue::Array(list) if key == "scratch" || key == "groups" => {
                    list.iter().map(|it| text_of(it.get_ref())).collect()
                }
                value => vec![text_of(value)],
            };
            for value in values {
                site.set(key, value.as_deref())
                    .map_err(|why| anyhow!("line {line}: {key}: {why}"))?;
            }
        }
        ensure!(!site.scratch.is_empty(), "it needs a line such as scratch = \"/nvme\"");
        Ok(site)
    }

    fn set(&mut self, key: &str, value: Option<&str>) -> Result<(), String> {
        if !KEYS.split(", ").any(|known| known == key) {
            return Err(format!("unknown key; the keys are {KEYS}"));
        }
        let value = value.ok_or("write its value in quotes")?;
        let word =
            || match value.chars().all(|it| it.is_ascii_alphanumeric() || "-_.:".contains(it)) {
                true => Ok(value.to_owned()),
                false => Err(format!("{value:?} is not a name")),
            };
        match key {
            "version" if value == VERSION => {}
            "scratch" if self.scratch.contains(&value.into()) => {
                return Err(format!("{value:?} is named twice"));
            }
            "scratch" if Path::new(value).is_absolute() => self.scratch.push(value.into()),
            "scratch" => return Err(format!("{value:?} is not an absolute path")),
            "capacity" => self.capacity_bytes = Some(parse_capacity(value)?),
            "memory" => self.memory_bytes = parse_memory(value)?,
            "interface" => self.interface = Some(word()?).filter(|name| !name.is_empty()),
            "host_suffix" => self.host_suffix = word()?,
            "ports" => self.ports = parse_ports(value)?,
            "feature" if value.is_empty() => {
                return Err("name a feature, or remove the line".into());
            }
            "feature" => self.feature = word()?,
            "deadline" => self.deadline = Some(parse_deadline(value)?),
            "barrier_deadline" => self.barrier_deadline = parse_duration(value)?,
            "stage_in_deadline" => self.stage_in_deadline = parse_duration(value)?,
            "stage_out_deadline" => self.stage_out_deadline = parse_duration(value)?,
            "encrypt" => {
                self.encrypt = Encrypt::from_str(value, true)
                    .map_err(|_| format!("{value:?} is neither \"all\" nor \"control\""))?
            }
            "source_rate" => {
                self.source_rate_bytes = Some(parse_capacity(value.trim_end_matches("/s"))?)
            }
            "squeue" => self.squeue = value.into(),
            "groups" if value.is_empty() => return Err("name a group, or remove the line".into()),
            "groups" => self.groups.push(value.to_owned()),
            "keep_for" => self.keep_for = parse_keep_for(value)?,
            _ => return Err(format!("this mayfly reads version {VERSION}, not {value}")),
        }
        Ok(())
    }

    /// Whether a job's `--constraint` names the opt-in feature.
    pub(crate) fn is_asked_for(&self, constraints: &str) -> bool {
        let mut features = constraints.split(|letter| "&|,[]()* ".contains(letter));
        features.any(|feature| feature.eq_ignore_ascii_case(&self.feature))
    }

    /// The longest that an epilog takes, with its sweep and its margins.
    pub(crate) fn epilog_time(&self) -> Duration {
        self.stage_out_deadline + 2 * self.barrier_deadline + Duration::from_secs(4 * 60)
    }

    /// Fails unless a user with these groups may have a file system.
    pub(crate) fn admit(&self, gids: &[u32]) -> Result<()> {
        let has = |name: &String| {
            Group::from_name(name).ok().flatten().is_some_and(|it| gids.contains(&it.gid.as_raw()))
        };
        ensure!(
            self.groups.is_empty() || self.groups.iter().any(has),
            "this site has Mayfly only for the groups {}; ask your admin",
            self.groups.join(", ")
        );
        Ok(())
    }

    /// The ports that a job's daemons try, in order. Jobs with close ids get different ones.
    pub(crate) fn ports_of(&self, job_id: u32) -> Vec<u16> {
        let count = self.ports.len() as u32;
        let tries = PORT_CANDIDATES.min(count);
        let port =
            |step| self.ports.start() + ((job_id % count + step * (count / tries)) % count) as u16;
        (0..tries).map(port).collect()
    }

    /// Gives a job the site's limits, or less if it asks for less.
    pub(crate) fn limit(&self, options: &mut StartOptions) -> Result<()> {
        for (flag, asked, limit) in [
            ("--capacity", &mut options.capacity, self.capacity_bytes),
            ("--memory", &mut options.memory, Some(self.memory_bytes)),
        ] {
            if let Some((asked, limit)) = asked.zip(limit).filter(|(asked, limit)| asked > limit) {
                let (asked, limit) = (units::size(asked), units::size(limit));
                bail!("{flag} {asked} is over this site's limit of {limit}");
            }
            *asked = asked.or(limit);
        }
        // A longer deadline would let a job hold up its nodes' epilogs.
        let limit = self.deadline.unwrap_or(DEADLINE_DEFAULT);
        ensure!(
            options.deadline.is_none_or(|asked| asked <= limit),
            "--deadline is over this site's limit of {}",
            units::duration(limit)
        );
        options.deadline = options.deadline.or(self.deadline);
        ensure!(
            options.keep_for.is_none_or(|asked| asked <= self.keep_for),
            "--keep-for is over this site's limit of {}",
            units::duration(self.keep_for)
        );
        options.keep_for = options.keep_for.or(Some(self.keep_for));
        ensure!(
            options.encrypt != Some(Encrypt::Control) || self.encrypt == Encrypt::Control,
            "--encrypt control needs a trusted network, and this site's settings do not say that it has one"
        );
        options.encrypt = options.encrypt.or(Some(self.encrypt));
        Ok(())
    }
}

/// Reads `capacity = 500G` as it is meant, though TOML wants quotes.
fn quote_bare_value(line: &str) -> String {
    let code = line.split('#').next().unwrap_or(line);
    let is_bare = |value: &str| {
        !value.is_empty()
            && value.chars().all(|it| it.is_ascii_alphanumeric() || " /._-".contains(it))
    };
    match code.split_once('=') {
        Some((key, value)) if is_bare(value.trim()) => format!("{key}= \"{}\"\n", value.trim()),
        _ => format!("{line}\n"),
    }
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1024..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(format!("{text:?} is not a range of ports from 1024 up, like \"27000-27999\"")),
    }
}

/// The site key, if nobody but this user can have read it.
pub(crate) fn read_key(dir: &Path) -> Result<Vec<u8>> {
    let path = dir.join(KEY_FILE);
    let shown = path.display();
    let key = fs::read(&path).with_context(|| format!("cannot read the site key {shown}"))?;
    let metadata = path.metadata()?;
    ensure!(
        metadata.uid() == nix::unistd::geteuid().as_raw() && metadata.mode() & 0o077 == 0,
        "the site key {shown} must belong to root and have mode 600"
    );
    ensure!(
        key.len() >= KEY_BYTES,
        "the site key {shown} is too short; remove it and run `mayfly slurm init`"
    );
    Ok(key)
}

/// The secret of one run of one job, which every node can work out alone.
pub(crate) fn job_secret(
    key: &[u8],
    cluster: &str,
    [job_id, uid, restarts]: [u32; 3],
) -> Result<[u8; 32]> {
    let job = format!("mayfly job 1\n{job_id}\n{uid}\n{restarts}\n{cluster}");
    Ok(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), job.as_bytes()).as_ref().try_into()?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    const PLAIN: &str = "# café\nscratch = \"/nvme\"\ncapacity = \"500G\"\nports = \"2000-2003\"\n";

    #[test]
    fn it_reads_the_same_however_it_is_saved() {
        let expected = Site::parse(PLAIN.as_bytes()).unwrap();
        assert_eq!((expected.capacity_bytes, &expected.ports), (Some(500 << 30), &(2000..=2003)));
        let utf16 = format!("\u{feff}{PLAIN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1 = PLAIN.chars().map(|letter| letter as u8).collect();
        let texts = [
            format!("\u{feff}{}", PLAIN.replace('\n', "\r\n")),
            PLAIN.replace('\n', "\r"),
            PLAIN.replace("500G", "500 GiB").replace(" = ", "\t=\u{a0}"),
            PLAIN.replace("\"500G\"", "536870912000"),
            PLAIN.replace("\"\n", " # why\n").replace('"', ""),
        ];
        for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, latin1]) {
            assert_eq!(Site::parse(&bytes).unwrap(), expected, "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (line, named) in [
            ("capacty = \"1G\"", "capacty: unknown key"),
            ("[limits]", "limits: unknown key"),
            ("memory = \"lots\"", "\"lots\" is not a size"),
            ("memory = [1]", "in quotes"),
            ("memory: 1G", "memory: 1G"),
            ("scratch = \"/twice\"", "duplicate"),
            ("encrypt = \"none\"", "neither"),
            ("version = 2", "version"),
        ] {
            let error = Site::parse(format!("{PLAIN}{line}\n").as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with("line 5: ") && error.contains(named), "{error}");
        }
    }

    #[test]
    fn scratch_may_be_a_list_of_different_absolute_paths() {
        let parse = |list: &str| Site::parse(format!("scratch = {list}").as_bytes());
        assert_eq!(
            parse("[\n\"/a\", # first\n'/b',\n]").unwrap().scratch,
            ["/a", "/b"].map(PathBuf::from)
        );
        for (list, named) in
            [("[]", "needs a line"), (r#"["/a", "/a/"]"#, "twice"), (r#"["/a", "b"]"#, "absolute")]
        {
            assert!(parse(list).unwrap_err().to_string().contains(named), "{list}");
        }
    }

    #[test]
    fn only_the_site_can_allow_file_data_in_the_clear() {
        let settle = |line: &str, encrypt| {
            let site = Site::parse(format!("{PLAIN}{line}").as_bytes()).unwrap();
            let mut options =
                StartOptions { encrypt, ..crate::slurm::comment::parse(b"", &[], 1).unwrap() };
            site.limit(&mut options).ok().and(options.encrypt)
        };
        let asked = [None, Some(Encrypt::All), Some(Encrypt::Control)];
        assert_eq!(asked.map(|it| settle("", it)), [asked[1], asked[1], None]);
        assert_eq!(asked.map(|it| settle("encrypt = control", it)), [asked[2], asked[1], asked[2]]);
    }

    #[test]
    fn the_feature_is_found_in_any_expression() {
        let site = Site::default();
        assert!(
            ["mayfly", "gpu&mayfly", "[a*2&mayfly*1]", "(a|b),mayfly"]
                .iter()
                .all(|it| site.is_asked_for(it))
        );
        assert!(!["", "mayfly2", "no-mayfly"].iter().any(|it| site.is_asked_for(it)));
    }

    #[test]
    fn a_secret_follows_from_the_key_as_in_every_release() {
        let secret = job_secret(&[7; 32], "c1", [4711, 1000, 2]).unwrap();
        let hex = secret.map(|byte| format!("{byte:02x}")).concat();
        assert_eq!(hex, "c7520c140b1b737caf8bf8187d0ad5515b3461845999085542d400f8b5274755");
    }

    #[test]
    fn every_part_of_a_job_changes_its_secret() {
        let secret = |key: u8, cluster, job| job_secret(&[key; 32], cluster, job).unwrap();
        let jobs = [[1, 1, 1], [2, 1, 1], [1, 2, 1], [1, 1, 2]].map(|job| secret(0, "a", job));
        let all = jobs.into_iter().chain([secret(1, "a", [1; 3]), secret(0, "b", [1; 3])]);
        assert_eq!(all.collect::<std::collections::HashSet<_>>().len(), 6);
    }

    proptest! {
        #![proptest_config(seeded::cases(2000))]

        #[test]
        fn a_damaged_file_gives_sound_settings_or_a_reason(edits in prop::collection::vec((0..PLAIN.len(), any::<u8>()), 1..4)) {
            let mut bytes = PLAIN.as_bytes().to_vec();
            edits.into_iter().for_each(|(place, byte)| bytes[place] = byte);
            match Site::parse(&bytes) {
                Ok(site) => prop_assert!(site.scratch[0].is_absolute() && !site.ports_of(1).is_empty()),
                Err(error) => prop_assert!(error.to_string().contains("line")),
            }
        }

        #[test]
        fn a_job_gets_distinct_ports_in_the_range(job_id: u32, first in 1024u16.., more in 0u16..40) {
            let site = Site { ports: first..=first.saturating_add(more), ..Site::default() };
            let ports = site.ports_of(job_id);
            let distinct: std::collections::HashSet<_> = ports.iter().collect();
            prop_assert_eq!(distinct.len(), site.ports.len().min(8));
            prop_assert!(ports.iter().all(|port| site.ports.contains(port)));
        }
    }
}
