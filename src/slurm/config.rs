//! The few facts that Mayfly needs from slurm.conf. Hooks must not call Slurm to ask for them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::environment::variable;

const USUAL_PATHS: [&str; 3] =
    ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf", "/etc/slurm-llnl/slurm.conf"];
const INCLUDE_DEPTH_MAX: u32 = 8;
const KILL_WAIT_DEFAULT_S: u64 = 30;
/// The flags that bring `Alloc` with them.
const ALLOC_FLAGS: [&str; 5] = ["alloc", "contain", "x11", "deferbatch", "runinjob"];

/// The settings of slurm.conf, with keys in lower case.
#[derive(Default)]
pub(crate) struct Config(HashMap<String, String>);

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
        let mut config = Config::default();
        config.read(&path, 0)?;
        Some(config)
    }

    fn read(&mut self, path: &Path, depth: u32) -> Option<()> {
        let text = std::fs::read(path).ok().filter(|_| depth < INCLUDE_DEPTH_MAX)?;
        let text = mayfly_base::typed::decode(&text).replace("\\\n", "");
        for line in text.lines().map(|line| line.split('#').next().unwrap_or(line).trim()) {
            match (line.split_once(char::is_whitespace), line.split_once('=')) {
                (Some((word, file)), _) if word.eq_ignore_ascii_case("include") => {
                    let cluster = self.0.get("clustername").map_or("", String::as_str);
                    self.read(&path.parent()?.join(file.trim().replace("%c", cluster)), depth + 1)?;
                }
                (_, Some((key, value))) => {
                    let value = value.split_whitespace().next().unwrap_or("").trim_matches('"');
                    self.0.insert(key.trim().to_lowercase(), value.to_owned());
                }
                _ => {}
            }
        }
        Some(())
    }

    /// The time between `SIGTERM` and `SIGKILL` at the end of a job.
    pub(super) fn kill_wait(&self) -> Duration {
        let seconds = self.0.get("killwait").and_then(|value| value.parse().ok());
        Duration::from_secs(seconds.unwrap_or(KILL_WAIT_DEFAULT_S))
    }

    pub(crate) fn prolog(&self) -> Option<&Path> {
        self.0.get("prolog").map(Path::new)
    }

    pub(crate) fn obstacles(&self) -> Vec<Obstacle> {
        let flags = self.0.get("prologflags").map(|flags| flags.to_lowercase()).unwrap_or_default();
        let has = |flag: &str| flags.split(',').any(|set| set == flag);
        let has_alloc = ALLOC_FLAGS.into_iter().any(has);
        let checks = [
            (
                !has_alloc,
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
    fn prolog_flags_are_judged() {
        assert_eq!(obstacles("prologflags = alloc,\\\ndeferbatch # fine\r\n"), [""; 0]);
        assert_eq!(obstacles(""), ["Alloc!"]);
        assert_eq!(obstacles("PrologFlags=Contain"), ["DeferBatch"]);
        assert_eq!(
            obstacles("PrologFlags=Alloc,DeferBatch,Serial,RunInJob"),
            ["Serial", "RunInJob!"]
        );
    }
}
