//! Prometheus metrics of this machine's daemons, which are asked at each scrape.
//!
//! Whoever reaches the port can read the metrics, which therefore hold no path.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use mayfly_daemon::control::{Client, NodeState, NodeStatus, Request};
use mayfly_staging::DrainStatus;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::MetricType::{Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;

use crate::instance::{Instance, LocalNode};

const TIMEOUT: Duration = Duration::from_secs(2);

type Figure = (&'static str, MetricType, &'static str, fn(&NodeStatus) -> f64);

#[rustfmt::skip]
const FIGURES: [Figure; 19] = [
    ("entries", Gauge, "Names that the node owns", |it| it.entries as f64),
    ("stored_bytes", Gauge, "Bytes that the node owns", |it| it.stored_bytes as f64),
    ("cached_bytes", Gauge, "Its copies of other nodes' bytes", |it| it.cached_bytes as f64),
    ("capacity_bytes", Gauge, "The scratch that it may use", |it| it.capacity_bytes as f64),
    ("read_bytes", Counter, "Bytes read by programs", |it| it.activity.read.bytes as f64),
    ("read_files", Counter, "Files opened for reading", |it| it.activity.read.files as f64),
    ("written_bytes", Counter, "Bytes written by programs", |it| it.activity.written.bytes as f64),
    ("written_files", Counter, "Files opened for writing", |it| it.activity.written.files as f64),
    ("fetched_bytes", Counter, "Bytes that reads needed from other nodes", |it| it.activity.fetched_bytes as f64),
    ("waited_seconds", Counter, "Time that programs waited", |it| it.activity.waited_seconds),
    ("staged_in_bytes", Counter, "Bytes of finished stage-ins", |it| it.activity.staged_in.bytes as f64),
    ("staged_out_bytes", Counter, "Bytes of finished stage-outs", |it| it.activity.staged_out.bytes as f64),
    ("dataset_source_bytes", Counter, "Bytes read from the sources of datasets", |it| it.staging.dataset_source_bytes as f64),
    ("drain_pending_bytes", Gauge, "Bytes that drains have yet to copy", |it| of_drains(it, |drain| drain.pending.bytes)),
    ("failing_drains", Gauge, "Drains whose latest round failed", |it| of_drains(it, |drain| drain.error.is_some().into())),
    ("single_copy_entries", Gauge, "Names that only this node has, of two copies", |it| it.single_copies.single_copy_entries as f64),
    ("single_copy_bytes", Gauge, "Bytes that only this node has, of two copies", |it| it.single_copies.single_copy_bytes as f64),
    ("recopy_seconds", Gauge, "Time until they have two again, once that is known", |it| it.single_copies.recopy_seconds.unwrap_or(0.0)),
    ("recopy_lacks_room", Gauge, "No node has room for a second copy", |it| u8::from(it.single_copies.recopy_lacks_room).into()),
];

fn of_drains(node: &NodeStatus, figure: fn(&DrainStatus) -> u64) -> f64 {
    node.staging.drains.iter().map(figure).sum::<u64>() as f64
}

pub(super) fn scrape(instance: &Instance) -> Result<String> {
    let describe = |node: &LocalNode| {
        let client = Client::greet(Client::dial(&node.dir).ok()?, TIMEOUT).ok()?;
        client.request(&Request::OwnStatus, TIMEOUT, &mut ()).ok()
    };
    let nodes = instance.local_nodes().iter().map(|node| {
        describe(node).unwrap_or_else(|| NodeStatus { rank: node.rank, ..NodeStatus::default() })
    });
    let mut registry = Registry::with_prefix("mayfly");
    let name = instance.spec().name.clone();
    registry.register_collector(Box::new(Scrape { name, nodes: nodes.collect() }));
    let mut body = String::new();
    text::encode(&mut body, &registry)?;
    Ok(body)
}

#[derive(Debug)]
struct Scrape {
    name: String,
    nodes: Vec<NodeStatus>,
}

impl Scrape {
    fn labels(&self, node: &NodeStatus) -> Vec<(&'static str, String)> {
        vec![("name", self.name.clone()), ("rank", node.rank.to_string())]
    }

    fn living(&self) -> impl Iterator<Item = &NodeStatus> {
        self.nodes.iter().filter(|node| node.state == NodeState::Up)
    }

    fn encode_operations(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let kinds = || {
            self.living().flat_map(|node| {
                node.activity.operations.iter().map(|(operation, latency)| {
                    ([self.labels(node), vec![("operation", operation.name())]].concat(), latency)
                })
            })
        };
        let mut family = encoder.encode_descriptor("operations", "Operations", None, Counter)?;
        for (labels, latency) in kinds() {
            let mut metric = family.encode_family(&labels)?;
            metric.encode_counter::<NoLabelSet, _, u64>(&latency.count, None)?;
        }
        let help = "The daemon's time for the operations that programs waited for";
        let mut family = encoder.encode_descriptor("operation_seconds", help, None, Histogram)?;
        for (labels, latency) in kinds() {
            let buckets: Vec<_> = latency.buckets().collect();
            let count = buckets.iter().map(|(_, count)| count).sum();
            let mut metric = family.encode_family(&labels)?;
            metric.encode_histogram::<NoLabelSet>(latency.total_seconds, count, &buckets, None)?;
        }
        Ok(())
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut family = encoder.encode_descriptor("up", "The daemon answers", None, Gauge)?;
        for node in &self.nodes {
            let is_up = i64::from(node.state == NodeState::Up);
            family.encode_family(&self.labels(node))?.encode_gauge(&is_up)?;
        }
        for (name, kind, help, figure) in FIGURES {
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for node in self.living() {
                let labels = self.labels(node);
                let mut metric = family.encode_family(&labels)?;
                match kind {
                    Counter => metric.encode_counter::<NoLabelSet, _, u64>(&figure(node), None)?,
                    _ => metric.encode_gauge(&figure(node))?,
                }
            }
        }
        self.encode_operations(&mut encoder)
    }
}
