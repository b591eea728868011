//! A cluster in miniature, whose links and disks are slowed until they set the pace.
//!
//! Each node is a network namespace, on a bridge in this process's own. A disk is a loop device that
//! a cgroup limits, which slows reads and direct writes, but not the kernel's writeback. All of this
//! needs root, and `Setting::Private`.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::stat::{major, minor};

use super::host::{self, dir_name};
use super::instance::Daemon;
use super::target::Target;
use crate::options::Options;
use crate::report::names::SHIM;

pub(crate) const NODES: u16 = 4;
pub(crate) const LINK_MB_PER_S: u64 = 50;
pub(crate) const DISK_MB_PER_S: u64 = 40;
const DISK_BYTES: u64 = 4 << 30;
const DAEMON_PORT: u16 = 7700;
const CGROUP_V1: &str = "/sys/fs/cgroup/blkio";
const MEMORY_CGROUP_V1: &str = "/sys/fs/cgroup/memory";
const CGROUP_V2: &str = "/sys/fs/cgroup";

pub(crate) struct Model {
    /// A tmpfs that only this process and its children see. Node K has `K/` in it.
    pub(crate) dir: String,
    /// Where the disks' images lie, until they are mounted.
    images: String,
    cgroup: String,
    /// With cgroups of version 2, the same.
    memory_cgroup: String,
}

fn shell(script: &str, arguments: &[&str]) -> Result<String> {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin\n{script}");
    host::run(&[&["sh", "-ec", &script, "sh"], arguments].concat())
}

pub(crate) fn addresses(port: u16) -> Vec<String> {
    (1..=NODES).map(|host| format!("10.78.0.{host}:{port}")).collect()
}

impl Model {
    /// Both are empty directories: `dir` with a path short enough for sockets, `images` on a disk.
    pub(crate) fn build(dir: &str, images: &str) -> Result<Model> {
        let tops = if Path::new(CGROUP_V1).is_dir() {
            [CGROUP_V1, MEMORY_CGROUP_V1]
        } else {
            [CGROUP_V2; 2]
        };
        let [cgroup, memory_cgroup] = tops.map(|top| format!("{top}/{}", dir_name("model")));
        let model = Model { dir: dir.to_owned(), images: images.to_owned(), cgroup, memory_cgroup };
        for cgroup in [&model.cgroup, &model.memory_cgroup] {
            fs::create_dir_all(cgroup)
                .with_context(|| format!("cannot make the cgroup {cgroup}"))?;
        }
        let setup = r#"mount -t tmpfs model "$1"; ip link add switch up type bridge"#;
        shell(setup, &[&model.dir])?;
        let limit = format!("root tbf rate {LINK_MB_PER_S}mbps burst 256k latency 5ms");
        for node in 0..NODES {
            let host = node + 1;
            let script = format!(
                r#"mkdir "$1" "$1/scratch"; touch "$1/net"
                unshare --net="$1/net" ip link add eth0 mtu 9000 type veth peer name port{node} mtu 9000 netns $$
                ip link set port{node} master switch up
                tc qdisc add dev port{node} {limit}
                nsenter --net="$1/net" sh -ec 'ip link set lo up; ip link set eth0 up
                    ip address add 10.78.0.{host}/24 dev eth0; tc qdisc add dev eth0 {limit}'"#
            );
            shell(&script, &[&format!("{}/{node}", model.dir)])?;
        }
        Ok(model)
    }

    /// Gives each node a slow disk, and returns its path with `{node}` in it.
    pub(crate) fn add_disks(&self, name: &str) -> Result<String> {
        for node in 0..NODES {
            self.add_shared_disk(&format!("{node}/{name}"), DISK_MB_PER_S)?;
        }
        Ok(format!("{}/{{node}}/{name}", self.dir))
    }

    /// Adds one disk, whose rate all nodes share, and returns its path.
    pub(crate) fn add_shared_disk(&self, name: &str, mb_per_s: u64) -> Result<String> {
        let (image, point) = (format!("{}/image", self.images), format!("{}/{name}", self.dir));
        fs::File::create_new(&image)?.set_len(DISK_BYTES)?;
        let script = r#"mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=1 "$1"
            mkdir "$2"; mount -o loop "$1" "$2"; rm "$1""#;
        shell(script, &[&image, &point])?;
        self.limit_disk(fs::metadata(&point)?.dev(), mb_per_s)
            .context("cannot limit a disk's rate")?;
        Ok(point)
    }

    /// For all nodes together, with what they put in the page cache.
    pub(crate) fn limit_memory(&self, bytes: u64) -> Result<()> {
        let file =
            if self.cgroup == self.memory_cgroup { "memory.max" } else { "memory.limit_in_bytes" };
        fs::write(format!("{}/{file}", self.memory_cgroup), bytes.to_string())
            .context("cannot limit memory")
    }

    fn limit_disk(&self, device: u64, mb_per_s: u64) -> std::io::Result<()> {
        let (device, rate) = (format!("{}:{}", major(device), minor(device)), mb_per_s * 1_000_000);
        let set = |file: &str, limit: String| fs::write(format!("{}/{file}", self.cgroup), limit);
        if self.cgroup.starts_with(CGROUP_V1) {
            set("blkio.throttle.read_bps_device", format!("{device} {rate}"))?;
            set("blkio.throttle.write_bps_device", format!("{device} {rate}"))
        } else {
            set("io.max", format!("{device} rbps={rate} wbps={rate}"))
        }
    }

    /// The words that run a program on the node `{node}`.
    fn enter(&self) -> Vec<String> {
        let script = r#"echo $$ >"$1/cgroup.procs"; echo $$ >"$2/cgroup.procs"; node=$3; shift 3
            MAYFLY_RUNTIME_DIR=$node exec nsenter --net="$node/net" "$@""#;
        let node = format!("{}/{{node}}", self.dir);
        ["sh", "-ec", script, "sh", &self.cgroup, &self.memory_cgroup, &node]
            .map(String::from)
            .into()
    }

    fn command(&self, node: u16, words: &[&str]) -> std::process::Command {
        let words = self.enter().into_iter().chain(words.iter().map(|word| word.to_string()));
        host::command(&words.map(|it| it.replace("{node}", &node.to_string())).collect::<Vec<_>>())
    }

    /// The nodes with no Mayfly, each working in its own `dir`.
    pub(crate) fn bare(&self, name: &str, dir: &str) -> Target {
        let mut target = Target::new(name, self.enter(), Some(dir));
        target.shared = false;
        target
    }

    /// What all the nodes have sent over their links.
    pub(crate) fn sent_bytes(&self) -> Result<u64> {
        let ports = shell("ip -json -stats link show master switch", &[])?;
        let ports: Vec<serde_json::Value> = serde_json::from_str(&ports)?;
        Ok(ports.iter().filter_map(|port| port["stats64"]["rx"]["bytes"].as_u64()).sum())
    }

    /// Starts a daemon on the first `nodes`. `start` are their options, in which `{node}` may stand.
    pub(crate) fn start(
        &self,
        options: &Options,
        nodes: u16,
        start: &[&str],
    ) -> Result<Cluster<'_>> {
        let (secret, mut bytes) = (format!("{}/secret", self.dir), [0; 32]);
        fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
        fs::write(&secret, bytes)?;
        fs::set_permissions(&secret, fs::Permissions::from_mode(0o600))?;
        let (peers, mount) =
            (addresses(DAEMON_PORT)[..nodes.into()].join(","), format!("{}/mount", self.dir));
        let mut words = vec![&options.mayfly, "daemon", "--rank", "{node}", "--peers", &peers];
        let own_mount = format!("{mount}{{node}}");
        words.extend(["--secret-file", &secret, "--mount", &own_mount]);
        words.extend(["--access", "preload", "--no-summary"].iter().chain(start));
        words.extend(options.start.split_whitespace());

        let attach = [&options.mayfly, "exec", "--"].map(String::from);
        let target = Target::new(SHIM, [self.enter(), attach.into()].concat(), None);
        let mayfly = options.mayfly.clone();
        let mut cluster =
            Cluster { model: self, mayfly, launchers: Vec::new(), cut_off: None, target };
        for node in 0..nodes {
            cluster.launchers.push(self.command(node, &words).stdout(Stdio::piped()).spawn()?);
        }
        for launcher in &mut cluster.launchers {
            let mut line = String::new();
            BufReader::new(launcher.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
            ensure!(line == "ready\n", "`mayfly daemon {}` has not started", start.join(" "));
        }
        Ok(cluster)
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        _ = shell(r#"umount --lazy "$1""#, &[&self.dir]);
        _ = fs::remove_dir(&self.cgroup);
        _ = fs::remove_dir(&self.memory_cgroup);
    }
}

/// Writes the files below each node's `dir` to their disk, and drops them from the page cache.
pub(crate) fn evict(dir: &str) -> Result<()> {
    fn walk(path: &Path) -> Result<()> {
        if path.is_symlink() {
            // A scratch and its further drives lead to each other.
        } else if path.is_dir() {
            fs::read_dir(path)?.try_for_each(|entry| walk(&entry?.path()))?;
        } else if path.is_file() {
            let file = fs::File::open(path)?;
            file.sync_all()?;
            posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
        }
        Ok(())
    }
    (0..NODES).try_for_each(|node| walk(dir.replace("{node}", &node.to_string()).as_ref()))
}

/// Mayfly on the model.
pub(crate) struct Cluster<'a> {
    model: &'a Model,
    mayfly: String,
    launchers: Vec<Child>,
    cut_off: Option<u16>,
    pub(crate) target: Target,
}

impl Cluster<'_> {
    /// Takes a node's link down for good.
    pub(crate) fn cut_off(&mut self, node: u16) -> Result<()> {
        self.cut_off = Some(node);
        shell(&format!("ip link set port{node} down"), &[]).map(drop)
    }

    pub(crate) fn mayfly(&self, arguments: &[&str]) -> Result<String> {
        host::output(&mut self.model.command(0, &[&[&*self.mayfly], arguments].concat()))
    }

    pub(crate) fn daemons(&self) -> Result<Vec<Daemon>> {
        Daemon::all_in(&serde_json::from_str(&self.mayfly(&["status", "--json"])?)?).collect()
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        let is_down = self.mayfly(&["down", "--discard"]).is_ok();
        if let Some(node) = self.cut_off {
            _ = host::output(&mut self.model.command(node, &[&self.mayfly, "down", "--discard"]));
        }
        for launcher in &mut self.launchers {
            if !is_down {
                _ = launcher.kill();
            }
            _ = launcher.wait();
        }
    }
}
