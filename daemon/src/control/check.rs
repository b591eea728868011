//! The check: every daemon scrubs what it holds, all at once, and the asked node adds it up.

use futures::future::join_all;
use mayfly_protocol::{Partition, Rank};
use mayfly_rpc::{Call, Rpc, Target};
use mayfly_server::api::{Report, Scrub, ScrubPart};
use mayfly_staging::ScrubDatasets;
use mayfly_storage::chunks::Holding;
use mayfly_storage::metadata::Position;

pub(crate) async fn check(rpc: &Rpc) -> Report {
    let mut all = Report::default();
    let mut led = vec![Vec::new(); rpc.map().nodes().into()];
    rpc.placement().partitions().for_each(|it| led[rpc.map().primary(it).index()].push(it));
    let reports =
        join_all(rpc.map().ranks().zip(led).map(|(rank, led)| check_daemon(rpc, rank, led))).await;
    reports.into_iter().for_each(|report| all.merge(report));
    all
}

async fn check_daemon(rpc: &Rpc, rank: Rank, led: Vec<Partition>) -> Report {
    let mut report = Report::default();
    for partition in led {
        for part in ScrubPart::of_a_partition(rpc.placement().has_names(partition)) {
            check_pages(rpc, partition.into(), |from| Scrub { part, from }, &mut report).await;
        }
        if rpc.map().replica(partition).is_some() && rpc.check(partition).is_err() {
            let page_at = |from| Scrub { part: ScrubPart::Blocks, from };
            check_pages(rpc, Target::Replica(partition), page_at, &mut report).await;
        }
    }
    for holding in Holding::ALL.into_iter().filter(|_| !rpc.roster().is_out(rank)) {
        check_pages(rpc, rank.into(), |from| ScrubDatasets { holding, from }, &mut report).await;
    }
    report
}

async fn check_pages<C: Call<Reply = (Report, Option<Position>)>>(
    rpc: &Rpc,
    target: Target,
    page_at: impl Fn(Position) -> C,
    report: &mut Report,
) {
    let mut next = Some((0, 0));
    while let Some(from) = next {
        let scrubbed = rpc.call(target, page_at(from)).await;
        let page;
        (page, next) = scrubbed.unwrap_or_else(|error| (Report::unchecked(&error), None));
        report.merge(page);
    }
}
