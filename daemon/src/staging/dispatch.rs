//! Serves the calls of a [`walk`](super::walk): each goes to the work of its job's direction.

use mayfly_protocol::{Errno, Rank};

use super::job::{Direction, Job};
use super::outside::join;
use super::walk::{Batch, Pass, Preloader, Walk, fail_all, failure};
use super::{Outcome, inward};
use crate::error::Result;
use crate::node::Node;
use crate::peer::Call;

impl Call for Walk {
    type Reply = Outcome;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Outcome> {
        let Walk { plan, pass, parent, name } = self;
        let job = Job::join(node, plan);
        let top = job.top().await?;
        let walked = match job.plan.direction {
            Direction::In => inward::walk(&job, pass, &top, &parent, &name).await,
            Direction::Out => Err(Errno::EINVAL.into()),
            Direction::Load(dataset) => {
                node.preload_directory(&job, dataset, &join(&parent.path, &name)).await
            }
        };
        Ok(walked.unwrap_or_else(|error| {
            failure(&job, pass, &parent.path, &name, format!("this folder and all in it: {error}"))
        }))
    }
}

impl Call for Batch {
    type Reply = Outcome;

    async fn serve(self, node: &Node, _from: Rank) -> Result<Outcome> {
        let Batch { plan, pass, branch, leaves } = self;
        let job = Job::join(node, plan);
        let top = job.top().await?;
        let folder = top.descend(&branch.path);
        let done = async {
            std::io::Result::Ok(match (job.plan.direction, pass) {
                (Direction::In, Pass::Survey) => {
                    inward::survey(&job, &folder.await?, &branch, &leaves).await
                }
                (Direction::In, Pass::Copy) => {
                    inward::copy(&job, &folder.await?, &branch, &leaves).await
                }
                (Direction::Out, _) => return Err(std::io::ErrorKind::InvalidInput.into()),
                (Direction::Load(dataset), _) => {
                    node.preload_files(&job, dataset, &branch, &leaves).await
                }
            })
        };
        Ok(done.await.unwrap_or_else(|error| fail_all(&job, pass, &branch, &leaves, error)))
    }
}
