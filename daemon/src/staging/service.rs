//! Puts the parts of staging together.

use std::rc::Rc;

use crate::staging::handles::{Rpc, Vfs};
use crate::staging::job::Jobs;
use crate::staging::mount::Mount;
use crate::staging::settings::Settings;
use crate::staging::stage_in::StageIn;
use crate::staging::writeback::{Drains, Exporter, StageOut, WriteBacks};

pub(crate) struct Staging {
    pub mount: Rc<Mount>,
    pub jobs: Rc<Jobs>,
    pub stage_in: Rc<StageIn>,
    pub exporter: Rc<Exporter>,
    pub drains: Rc<Drains>,
    pub stage_out: StageOut,
}

impl Staging {
    pub(crate) fn new(vfs: Vfs, rpc: Rpc, settings: Settings) -> Staging {
        let (mount, settings) = (Rc::new(Mount::new(vfs, rpc.clone())), Rc::new(settings));
        let jobs = Rc::new(Jobs::new(rpc, settings.clone()));
        let stage_in = Rc::new(StageIn::new(mount.clone(), jobs.clone(), settings.clone()));
        let write_backs = WriteBacks { mount: mount.clone(), jobs: jobs.clone(), settings };
        Staging {
            stage_in,
            exporter: Rc::new(Exporter::new(mount.clone(), jobs.clone())),
            drains: Rc::new(Drains::new(write_backs.clone())),
            stage_out: StageOut::new(write_backs),
            mount,
            jobs,
        }
    }
}
