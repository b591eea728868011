//! Lets a killed program go while its request still waits, as it may for a dataset's source.
//!
//! The kernel holds a thread until its request is answered, even after `SIGKILL`, and Slurm drains
//! a node on which a job's programs do not die.

use std::time::Duration;

use mayfly_base::process_table;

use crate::activity::Operation;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Returns once the thread `pid` has been killed, if its request changes nothing.
pub(super) async fn wait(operation: Operation, pid: u32) {
    if !matches!(operation, Operation::Stat | Operation::Read | Operation::List) {
        return std::future::pending().await;
    }
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        if process_table::is_being_killed(pid as i32) {
            return;
        }
    }
}
