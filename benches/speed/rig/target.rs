//! The file systems under test, and how to start a program on one of their nodes.
//!
//! Inside a Slurm job of several nodes, node K is the job's Kth; otherwise all are this machine.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Result, bail};

use super::instance::{Daemon, Instance, Usage};
use crate::client::DIR_VARIABLE;
use crate::options::{Options, slurm_nodes};
use crate::report::names::{FUSE, SHIM, TMPFS};

pub(crate) struct Target {
    pub(crate) name: String,
    /// Every node sees what the others write.
    pub(crate) shared: bool,
    /// The words that go before a program. Here and in `dir`, `{node}` is its node's number.
    prefix: Vec<String>,
    /// With none, `prefix` attaches a program to Mayfly.
    dir: Option<String>,
    instance: Option<Instance>,
}

impl Target {
    /// tmpfs, Mayfly on the shim, and the baselines that the user has named.
    pub(crate) fn all(options: &Options) -> Result<Vec<Target>> {
        let mut targets = vec![Target::tmpfs(options), Target::shim(options, options.nodes, &[])?];
        targets.extend(Target::baselines(options)?);
        Ok(targets)
    }

    pub(crate) fn baselines(options: &Options) -> Result<Vec<Target>> {
        for (name, _) in &options.prefix {
            if !options.baseline.iter().any(|known| known.0 == *name) {
                bail!("--prefix names {name}, but no --baseline does");
            }
        }
        let baselines = options.baseline.iter().map(|(name, dir)| {
            let prefix = options.prefix.iter().find(|prefix| prefix.0 == *name);
            Target::dir(name, dir, prefix.map_or("", |prefix| &prefix.1))
        });
        Ok(baselines.collect())
    }

    pub(crate) fn tmpfs(options: &Options) -> Target {
        Target { shared: slurm_nodes().is_none(), ..Target::dir(TMPFS, &options.scratch, "") }
    }

    pub(crate) fn dir(name: &str, dir: &str, prefix: &str) -> Target {
        Target::new(name, prefix.split_whitespace().map(String::from).collect(), Some(dir))
    }

    pub(crate) fn new(name: &str, prefix: Vec<String>, dir: Option<&str>) -> Target {
        let (name, dir) = (name.to_owned(), dir.map(String::from));
        Target { name, shared: true, prefix, dir, instance: None }
    }

    pub(crate) fn shim(options: &Options, nodes: u16, start: &[&str]) -> Result<Target> {
        Target::mayfly(options, SHIM, nodes, &[&["--access", "preload"], start].concat())
    }

    pub(crate) fn fuse(options: &Options, nodes: u16, start: &[&str]) -> Result<Target> {
        Target::mayfly(options, FUSE, nodes, &[&["--access", "fuse"], start].concat())
    }

    pub(crate) fn mayfly(
        options: &Options,
        name: &str,
        nodes: u16,
        start: &[&str],
    ) -> Result<Target> {
        Ok(Target::of(name, Instance::start(options, nodes, start, &[])?))
    }

    pub(crate) fn of(name: &str, instance: Instance) -> Target {
        let prefix = instance.prefix();
        Target { instance: Some(instance), ..Target::new(name, prefix, None) }
    }

    pub(crate) fn is_mayfly(&self) -> bool {
        self.dir.is_none()
    }

    /// The directory in which programs on a node see this file system, or the shim's mount.
    pub(crate) fn root(&self, node: u16) -> String {
        let root = self.dir.as_ref().or(self.instance.as_ref().map(|instance| &instance.mount));
        root.map_or_else(String::new, |root| on_node(root, node))
    }

    /// The words that go before a program to run it on a node.
    pub(crate) fn launcher(&self, node: u16) -> Vec<OsString> {
        let step = slurm_nodes()
            .map(|_| format!("srun --overlap --unbuffered --nodes 1 --ntasks 1 --relative {node}"));
        let step = step.iter().flat_map(|step| step.split_whitespace().map(OsString::from));
        step.chain(self.prefix(node)).collect()
    }

    /// The words that go before a program which is on that node already.
    pub(crate) fn prefix(&self, node: u16) -> Vec<OsString> {
        self.prefix.iter().map(|word| on_node(word, node).into()).collect()
    }

    /// A command that runs `program` on a node, with `$BENCH_DIR` or `$MAYFLY_MOUNT` to work in.
    pub(crate) fn command(&self, node: u16, program: impl Into<OsString>) -> Command {
        let mut words = self.launcher(node);
        words.push(program.into());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_remove(DIR_VARIABLE);
        command.envs(self.dir.as_ref().map(|dir| (DIR_VARIABLE, on_node(dir, node))));
        command
    }

    /// Mayfly's daemons on this machine. Nothing is known of a baseline's servers.
    pub(crate) fn daemons(&self) -> &[Daemon] {
        self.instance.as_ref().map_or(&[], |instance| &instance.daemons)
    }

    pub(crate) fn usage(&self) -> Result<Usage> {
        Usage::of(self.daemons())
    }
}

fn on_node(text: &str, node: u16) -> String {
    text.replace("{node}", &node.to_string())
}
