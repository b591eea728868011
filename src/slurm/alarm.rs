//! Tells of a job's failure when nobody is listening: in the job's output and the system log.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::host::system_log;
use crate::ui::output;

pub(crate) fn raise(job_id: u32, output: Option<&Path>, message: &str) {
    let message = output::abridged(message);
    // It is not created: a path on the first node's own disk leads nowhere on another.
    let file = output.filter(|it| it.is_file()).map(|it| File::options().append(true).open(it));
    if let Some(Ok(mut file)) = file {
        let _ = file.write_all(output::plain(&message).as_bytes());
    }
    system_log::write(&format!("job {job_id} of user {}: {message}", nix::unistd::getuid()));
}
