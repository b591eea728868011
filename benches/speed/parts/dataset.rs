//! Epochs over a `--dataset` of small files, whose source is on tmpfs.
//!
//! bindfs over that directory shows what FUSE itself costs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::client::{Action, SMALL_FILE_BYTES, Task};
use crate::options::Options;
use crate::report::names::SHIM;
use crate::report::{Goal, Report, Unit};
use crate::rig::host::{dir_name, has_fuse, require, touch_memory};
use crate::rig::target::Target;
use crate::rig::team::Team;

/// Each client's share.
const FILES: u64 = 4000;

pub(super) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let (dir, files) = (dir_name("dataset"), options.scaled(FILES));
    Team::start(&Target::tmpfs(options), options.nodes)?.in_dir(&dir, |team| {
        team.run(&Task::own(Action::WriteSmall, &dir, files), 0)?;
        read_epochs(options, &Task::own(Action::ReadSmall, &dir, files), report)
    })
}

fn read_epochs(options: &Options, epoch: &Task, report: &mut Report) -> Result<()> {
    let start = ["--dataset", &format!("{}/{}", options.scratch, epoch.dir), &epoch.dir];
    let mut targets = vec![Target::tmpfs(options), Target::shim(options, options.nodes, &start)?];
    let mut bindfs = None;
    if has_fuse(report) {
        targets.push(Target::fuse(options, options.nodes, &start)?);
        if require(&["bindfs"], "bindfs", report) {
            bindfs = Some(Bindfs::mount(&options.scratch)?);
        }
    }
    targets.extend(bindfs.as_ref().map(|bindfs| Target::dir("bindfs", &bindfs.point, "")));

    let mut teams = Team::start_all(&targets, options.nodes)?;
    for round in 0..=options.rounds {
        let work = if round == 0 { "dataset: first epoch" } else { "dataset: warm epoch" };
        for team in &mut teams {
            touch_memory(2 * epoch.count * SMALL_FILE_BYTES as u64 * u64::from(options.nodes))?;
            let series = report.add(work, &team.target.name, Unit::PerSecond, team.run(epoch, 0)?);
            if round > 0 && team.target.name == SHIM {
                series.aim_for(Goal::TimesReference(1.25));
            }
        }
    }
    Ok(())
}

/// A mount, which goes when this is dropped, or with Ctrl-C since its server stays in the foreground.
struct Bindfs {
    point: String,
    server: Child,
}

impl Bindfs {
    fn mount(source: &str) -> Result<Bindfs> {
        let point = std::env::temp_dir().join(dir_name("bindfs")).display().to_string();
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
