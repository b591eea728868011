//! The check: every daemon scrubs what it holds, all at once, and the asked node adds it up.

use futures::future::join_all;
use mayfly_protocol::Rank;
use mayfly_rpc::{Call, Rpc};
use mayfly_server::api::{Report, Scrub, ScrubPart};
use mayfly_staging::ScrubDatasets;
use mayfly_storage::chunks::Holding;
use mayfly_storage::metadata::{Position, Side};

pub(crate) async fn check(rpc: &Rpc) -> Report {
    let mut all = Report::default();
    let reports = join_all(rpc.map().ranks().map(|rank| check_daemon(rpc, rank))).await;
    reports.into_iter().for_each(|report| all.merge(report));
    all
}

async fn check_daemon(rpc: &Rpc, rank: Rank) -> Report {
    let mut report = Report::default();
    for part in ScrubPart::of_a_daemon() {
        check_pages(rpc, rank, |from| Scrub { part, from }, &mut report).await;
    }
    for holding in Holding::ALL {
        check_pages(rpc, rank, |from| ScrubDatasets { holding, from }, &mut report).await;
    }
    if let Some(replica) =
        rpc.map().replica(rpc.map().partition_of(rank)).filter(|_| rpc.check(rank).is_err())
    {
        let part = ScrubPart::Blocks(Side::Replica);
        check_pages(rpc, replica, |from| Scrub { part, from }, &mut report).await;
    }
    report
}

async fn check_pages<C: Call<Reply = (Report, Option<Position>)>>(
    rpc: &Rpc,
    rank: Rank,
    page_at: impl Fn(Position) -> C,
    report: &mut Report,
) {
    let mut next = Some((0, 0));
    while let Some(from) = next {
        let scrubbed = rpc.call(rank, page_at(from)).await;
        let page;
        (page, next) = scrubbed.unwrap_or_else(|error| (Report::unchecked(&error), None));
        report.merge(page);
    }
}
