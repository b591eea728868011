//! The transfers that this build cannot do. Each real one shadows its namesake here.

use super::{Location, Options, Outcome, Progress, Status};
use crate::node::Node;

const ABSENT: &str = "this build cannot do that transfer";

pub(crate) async fn stage_in(
    _: &Node,
    _: &Location,
    _: &[u8],
    _: &Options,
    _: impl Fn(&Progress),
) -> Outcome {
    Outcome::refused(ABSENT)
}
pub(crate) async fn stage_out(
    _: &Node,
    _: &[u8],
    _: &Location,
    _: &Options,
    _: impl Fn(&Progress),
) -> Outcome {
    Outcome::refused(ABSENT)
}
pub(crate) async fn finish_drain(
    _: &Node,
    _: &[u8],
    _: &Location,
    _: &Options,
    _: impl Fn(&Progress),
) -> Outcome {
    Outcome::refused(ABSENT)
}
pub(crate) async fn attach_dataset(
    _: &Node,
    _: &Location,
    _: &[u8],
    _: &Options,
) -> anyhow::Result<()> {
    anyhow::bail!(ABSENT)
}
pub(crate) async fn start_drain(
    _: &Node,
    _: &[u8],
    _: &Location,
    _: &Options,
) -> anyhow::Result<()> {
    anyhow::bail!(ABSENT)
}
pub(crate) async fn wait_for_drains(_: &Node) -> Outcome {
    Outcome::default()
}
pub(crate) fn status(_: &Node) -> Status {
    Status::default()
}
