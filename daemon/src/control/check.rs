//! The check: every daemon audits what it holds, all at once, and the asked node adds it up.

use futures::future::join_all;
use mayfly_protocol::Rank;

use crate::dataset::AuditKept;
use crate::home::{Audit, Part, Position, Report};
use crate::node::Node;
use crate::peer::Numbered;
use crate::store::Side;

pub(crate) async fn check(node: &Node) -> Report {
    let mut all = Report::default();
    let reports = join_all(node.placement.ranks().map(|rank| check_daemon(node, rank))).await;
    reports.into_iter().for_each(|report| all.merge(report));
    all
}

async fn check_daemon(node: &Node, rank: Rank) -> Report {
    let mut report = Report::default();
    for part in Part::of_a_daemon() {
        check_pages(node, rank, |from| Audit { part, from }, &mut report).await;
    }
    for side in [Side::Own, Side::Mirror] {
        check_pages(node, rank, |from| AuditKept { side, from }, &mut report).await;
    }
    if node.has_mirror() && node.peers.check(rank).is_err() {
        let (mirror, part) = (node.placement.mirror(rank), Part::NeighboursBlocks);
        check_pages(node, mirror, |from| Audit { part, from }, &mut report).await;
    }
    report
}

async fn check_pages<C: Numbered<Reply = (Report, Option<Position>)>>(
    node: &Node,
    rank: Rank,
    page_at: impl Fn(Position) -> C,
    report: &mut Report,
) {
    let mut next = Some((0, 0));
    while let Some(from) = next {
        let audited = node.call(rank, page_at(from)).await;
        let page;
        (page, next) = audited.unwrap_or_else(|error| (Report::unchecked(&error), None));
        report.merge(page);
    }
}
