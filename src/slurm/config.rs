//! The few facts that Mayfly needs from slurm.conf. Hooks must not call Slurm to ask for them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::environment::variable;
use super::host_list;
use crate::host::dirs;

const USUAL_PATHS: [&str; 3] =
    ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf", "/etc/slurm-llnl/slurm.conf"];
const INCLUDE_DEPTH_MAX: u32 = 8;
const KILL_WAIT_DEFAULT_S: u64 = 30;
/// The flags that bring `Alloc` with them.
const ALLOC_FLAGS: [&str; 6] =
    ["alloc", "contain", "x11", "nohold", "forcerequeueonfail", "runinjob"];

/// The settings of slurm.conf, with keys in lower case.
#[derive(Default)]
pub(crate) struct Config {
    values: HashMap<String, String>,
    /// What follows `NodeName=` in each such line.
    nodes: Vec<String>,
    dir: PathBuf,
}

/// Something in slurm.conf that stands in Mayfly's way, and how to mend it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Obstacle {
    pub(crate) text: &'static str,
    /// No job can work like this.
    pub(crate) fatal: bool,
}

impl Config {
    /// This machine's configuration, if it can be found.
    pub(crate) fn load() -> Option<Config> {
        let named = variable("SLURM_CONF").map(PathBuf::from);
        let path =
            named.into_iter().chain(USUAL_PATHS.map(PathBuf::from)).find(|it| it.exists())?;
        let mut config = Config { dir: path.parent()?.to_owned(), ..Config::default() };
        config.read(&path, 0)?;
        Some(config)
    }

    fn read(&mut self, path: &Path, depth: u32) -> Option<()> {
        let text = std::fs::read(path).ok().filter(|_| depth < INCLUDE_DEPTH_MAX)?;
        let text = mayfly_base::typed::decode(&text).replace("\\\n", "");
        for line in text.lines().map(|line| line.split('#').next().unwrap_or(line).trim()) {
            match (line.split_once(char::is_whitespace), line.split_once('=')) {
                (Some((word, file)), _) if word.eq_ignore_ascii_case("include") => {
                    let cluster = self.values.get("clustername").map_or("", String::as_str);
                    self.read(&path.parent()?.join(file.trim().replace("%c", cluster)), depth + 1)?;
                }
                (_, Some((key, value))) if key.trim().eq_ignore_ascii_case("nodename") => {
                    self.nodes.push(value.to_owned())
                }
                (_, Some((key, value))) => {
                    let value = value.split_whitespace().next().unwrap_or("").trim_matches('"');
                    self.values.insert(key.trim().to_lowercase(), value.to_owned());
                }
                _ => {}
            }
        }
        Some(())
    }

    /// The time between `SIGTERM` and `SIGKILL` at the end of a job.
    pub(super) fn kill_wait(&self) -> Duration {
        let seconds = self.values.get("killwait").and_then(|value| value.parse().ok());
        Duration::from_secs(seconds.unwrap_or(KILL_WAIT_DEFAULT_S))
    }

    pub(crate) fn prolog(&self) -> Option<&Path> {
        self.values.get("prolog").map(Path::new)
    }

    fn has(&self, key: &str, part: &str) -> bool {
        self.values.get(key).is_some_and(|value| value.to_lowercase().contains(part))
    }

    /// Whether a job may get only a part of a node. That is the default from 23.11 on.
    pub(crate) fn shares_nodes(&self) -> bool {
        !self.has("selecttype", "linear")
    }

    pub(crate) fn allocates_memory(&self) -> bool {
        self.has("selecttypeparameters", "memory")
            || !self.values.contains_key("selecttypeparameters")
    }

    /// A setting in the line of a node, or else in the `DEFAULT` line before it.
    fn of_node(&self, node: &str, key: &str) -> Option<&str> {
        let mut default = None;
        for mut words in self.nodes.iter().map(|line| line.split_whitespace()) {
            let names = words.next()?;
            let value = words
                .filter_map(|word| word.split_once('='))
                .find(|it| it.0.eq_ignore_ascii_case(key));
            let value = value.map(|(_, value)| value).or(default);
            if names.eq_ignore_ascii_case("default") {
                default = value;
            } else if host_list::expand(names).is_ok_and(|names| names.iter().any(|it| it == node))
            {
                return value;
            }
        }
        None
    }

    pub(crate) fn cpus_of(&self, node: &str) -> Option<u64> {
        self.of_node(node, "cpus")?.parse().ok().filter(|cpus| *cpus > 0)
    }

    /// The address of each node whose name need not resolve.
    pub(crate) fn addresses(&self) -> HashMap<String, String> {
        let of_line = |line: &String| {
            let mut words = line.split_whitespace();
            let names = host_list::expand(words.next()?).ok()?;
            let mut settings = words.filter_map(|word| word.split_once('='));
            let (_, addresses) = settings.find(|it| it.0.eq_ignore_ascii_case("nodeaddr"))?;
            Some(names.into_iter().zip(host_list::expand(addresses).ok()?))
        };
        self.nodes.iter().filter_map(of_line).flatten().collect()
    }

    /// What an admin should know, and a job need not. `epilog_time` is the longest that one takes.
    pub(crate) fn traps(&self, epilog_time: Duration) -> Vec<String> {
        let key = ["EpilogTimeout", "PrologEpilogTimeout"]
            .into_iter()
            .find(|key| self.values.contains_key(&key.to_lowercase()));
        let timeout =
            key.and_then(|key| Some((key, self.values[&key.to_lowercase()].parse::<u64>().ok()?)));
        let needed = epilog_time.as_secs();
        let short = timeout.filter(|(_, seconds)| *seconds < needed).map(|(key, seconds)| {
format!("{key} in slurm.conf is {seconds} s, so a long stage-out drains its node; raise it to {needed}, or lower stage_out_deadline")
});
        let plugins = dirs::entries(self.dir.join("plugstack.conf.d")).map(|entry| entry.path());
        let mut plugins = plugins.chain([self
            .values
            .get("plugstackconfig")
            .map_or(self.dir.join("plugstack.conf"), PathBuf::from)]);
        let has_pyxis = plugins.any(|path| {
            std::fs::read(path).is_ok_and(|text| {
                mayfly_base::typed::decode(&text)
                    .lines()
                    .any(|line| line.split('#').next().is_some_and(|it| it.contains("pyxis")))
            })
        });
        let is_confined = |line: &String| {
            ["memspeclimit=", "corespeccount=", "cpuspeclist="]
                .iter()
                .any(|it| line.to_lowercase().contains(it))
        };
        let others = [
            (
                self.has("epilog", "*"),
                "Epilog in slurm.conf is a pattern, whose scripts run in reverse order, and one that kills the user's processes would cut stage-out short; give Mayfly's the name that sorts last",
            ),
            (
                has_pyxis,
                "pyxis runs the TaskProlog inside each container, and fails the task if it is not there; in a file in /etc/enroot/mounts.d, add the line `DIR DIR none x-create=dir,bind,ro` for the hooks' folder",
            ),
            (
                self.has("jobcontainertype", "tmpfs") || self.has("namespacetype", "/"),
                "jobs have a /tmp, a /dev/shm and mounts of their own, so they may not see FUSE; keep scratch out of those folders, and set Shared=true for them",
            ),
            (
                self.values.contains_key("healthcheckprogram"),
                "a node health check may take Mayfly's daemons for strays, since they belong to a user and to no step; have it spare processes named mayfly-*, as in NHC's check_ps_unauth_users",
            ),
            (
                self.nodes.iter().any(is_confined),
                "slurmd is confined to special cores or memory, and the daemons with it; leave it room for the site's memory setting and a few cores",
            ),
        ];
        short
            .into_iter()
            .chain(others.into_iter().filter(|it| it.0).map(|it| it.1.to_owned()))
            .collect()
    }

    pub(crate) fn obstacles(&self) -> Vec<Obstacle> {
        let flags =
            self.values.get("prologflags").map(|flags| flags.to_lowercase()).unwrap_or_default();
        let has = |flag: &str| flags.split(',').any(|set| set == flag);
        let has_alloc = ALLOC_FLAGS.into_iter().any(has);
        let checks = [
            (
                !has_alloc && has("deferbatch"),
                false,
                "PrologFlags in slurm.conf lacks Alloc, which DeferBatch implies only from Slurm 26.05; add it",
            ),
            (
                !has_alloc && !has("deferbatch"),
                true,
                "PrologFlags in slurm.conf lacks Alloc, so the prolog does not run on all of a \
                 job's nodes at once; set PrologFlags=Alloc,DeferBatch",
            ),
            (
                has_alloc && !has("deferbatch"),
                false,
                "PrologFlags in slurm.conf lacks DeferBatch, so a batch script can start before \
                 every node's prolog has ended; add it",
            ),
            (
                has("serial"),
                false,
                "PrologFlags in slurm.conf has Serial, so jobs that share nodes can time out \
                 waiting for each other's prologs and epilogs; remove it",
            ),
            (
                has("runinjob"),
                true,
                "PrologFlags in slurm.conf has RunInJob, so Slurm kills the daemons before they \
                 can stage out; remove it, or use `mayfly run` inside the job",
            ),
        ];
        let found = checks.into_iter().filter(|(applies, ..)| *applies);
        found.map(|(_, fatal, text)| Obstacle { text, fatal }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The flag that each obstacle is about, with a `!` if it is fatal.
    fn obstacles(included: &str) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        let main = dir.path().join("slurm.conf");
        std::fs::write(&main, "ClusterName=c1\n#PrologFlags=Serial\ninclude %c.conf\n").unwrap();
        std::fs::write(dir.path().join("c1.conf"), included).unwrap();
        let mut config = Config::default();
        config.read(&main, 0).unwrap();
        let flag = |it: &Obstacle| it.text.split([' ', ',']).nth(4).unwrap().to_owned();
        config.obstacles().iter().map(|it| flag(it) + if it.fatal { "!" } else { "" }).collect()
    }

    #[test]
    fn nodes_and_traps_are_found() {
        let dir = tempfile::tempdir().unwrap();
        let text = "NodeName=DEFAULT CPUs=64\nNodeName=a[1-2] NodeAddr=10.0.0.[7-8]\n\
NodeName=b CPUs=8 MemSpecLimit=99\nPrologEpilogTimeout=9999\nEpilogTimeout=60\nEpilog=/e.d/*";
        std::fs::write(dir.path().join("slurm.conf"), text).unwrap();
        std::fs::write(dir.path().join("plugstack.conf"), "required /lib/spank_pyxis.so").unwrap();
        let mut config = Config { dir: dir.path().into(), ..Config::default() };
        config.read(&dir.path().join("slurm.conf"), 0).unwrap();
        assert_eq!(["a2", "b", "c"].map(|node| config.cpus_of(node)), [Some(64), Some(8), None]);
        assert_eq!(config.addresses()["a2"], "10.0.0.8");
        let traps = config.traps(Duration::from_secs(100));
        let first_words = traps.iter().map(|trap| trap.split(' ').next().unwrap());
        assert_eq!(Vec::from_iter(first_words), ["EpilogTimeout", "Epilog", "pyxis", "slurmd"]);
        assert_eq!(Config::default().traps(Duration::MAX), [""; 0]);
    }

    #[test]
    fn prolog_flags_are_judged() {
        assert_eq!(obstacles("prologflags = alloc,\\\ndeferbatch # fine\r\n"), [""; 0]);
        assert_eq!(obstacles(""), ["Alloc!"]);
        assert_eq!(obstacles("PrologFlags=DeferBatch"), ["Alloc"]);
        assert_eq!(obstacles("PrologFlags=NoHold,DeferBatch"), [""; 0]);
        assert_eq!(obstacles("PrologFlags=Contain"), ["DeferBatch"]);
        assert_eq!(
            obstacles("PrologFlags=Alloc,DeferBatch,Serial,RunInJob"),
            ["Serial", "RunInJob!"]
        );
    }
}
