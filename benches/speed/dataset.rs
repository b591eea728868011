//! Epochs over a `--dataset` of small files, whose source is the tmpfs baseline's folder.
//!
//! bindfs over that folder shows what FUSE itself costs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::Options;
use crate::files::{Team, touch_memory};
use crate::report::{Report, Unit};
use crate::target::{TMPFS, Target, folder_name, has_fuse};
use crate::tool::require;
use crate::worker::{Action, SMALL_FILE_BYTES, Task};

/// Each client's share.
const FILES: u64 = 4000;

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let tmpfs = Target::folder(TMPFS, &options.scratch, "");
    let (folder, files) = (folder_name("dataset"), options.scaled(FILES));
    Team::start(&tmpfs, options.nodes)?.in_folder(&folder, |team| {
        team.run(&Task::own(Action::WriteSmall, &folder, files), 0)?;
        read_epochs(options, &Task::own(Action::ReadSmall, &folder, files), report)
    })
}

fn read_epochs(options: &Options, epoch: &Task, report: &mut Report) -> Result<()> {
    let source = options.scratch.join(&epoch.folder);
    let source = source.to_str().context("--scratch is not UTF-8")?;
    let mayfly = |name, access| {
        let start = ["--access", access, "--dataset", source, &epoch.folder];
        Target::mayfly(options, name, options.nodes, &start)
    };
    let mut targets =
        vec![Target::folder(TMPFS, &options.scratch, ""), mayfly("mayfly", "preload")?];
    let mut bindfs = None;
    if has_fuse(report) {
        targets.push(mayfly("mayfly, FUSE", "fuse")?);
        if require(&["bindfs"], "bindfs", report) {
            bindfs = Some(Bindfs::mount(&options.scratch)?);
        }
    }
    targets.extend(bindfs.as_ref().map(|bindfs| Target::folder("bindfs", &bindfs.point, "")));

    let teams = targets.iter().map(|target| Team::start(target, options.nodes));
    let mut teams = teams.collect::<Result<Vec<_>>>()?;
    for round in 0..=options.rounds {
        let work = if round == 0 { "dataset: first epoch, once" } else { "dataset: warm epoch" };
        for team in &mut teams {
            touch_memory(2 * epoch.count * SMALL_FILE_BYTES as u64 * u64::from(options.nodes))?;
            report.add(work, &team.target.name, Unit::PerSecond, team.run(epoch, 0)?);
        }
    }
    Ok(())
}

/// A mount, which goes when this is dropped, or with Ctrl-C since its server stays in the foreground.
struct Bindfs {
    point: PathBuf,
    server: Child,
}

impl Bindfs {
    fn mount(source: &Path) -> Result<Bindfs> {
        let point = std::env::temp_dir().join(folder_name("bindfs"));
        fs::create_dir(&point)?;
        let device_before = fs::metadata(&point)?.dev();
        let mut command = Command::new("bindfs");
        let server =
            command.args(["-f", "-r", "--no-allow-other"]).args([source, &point]).spawn()?;
        let mut bindfs = Bindfs { point, server };
        while fs::metadata(&bindfs.point)?.dev() == device_before {
            ensure!(bindfs.server.try_wait()?.is_none(), "bindfs cannot mount");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(bindfs)
    }
}

impl Drop for Bindfs {
    fn drop(&mut self) {
        _ = Command::new("fusermount3").arg("-uz").arg(&self.point).status();
        _ = self.server.kill();
        _ = self.server.wait();
        _ = fs::remove_dir(&self.point);
    }
}
