//! Daemons that have nothing but their membership, some of which are stopped.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use mayfly_base::clock::LogicalClock;
use mayfly_cluster::ClusterMap;
use mayfly_protocol::{Partition, Rank};
use mayfly_rpc::transport::Loopback;
use mayfly_rpc::{Config, Router, Rpc};
use mayfly_storage::metadata::MetadataStore;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;

use crate::{Membership, load_known};

const DEADLINE: Duration = Duration::from_secs(20);

struct Node {
    rpc: Rc<Rpc>,
    is_stopped: Rc<Cell<bool>>,
    _dir: tempfile::TempDir,
}

fn with_nodes(count: u16, test: impl AsyncFnOnce(&[Node])) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    LocalSet::new().block_on(&runtime.unwrap(), async {
        let start = |(rank, transport)| {
            let (dir, router, tasks) =
                (tempfile::tempdir().unwrap(), Router::new(), LocalSet::new());
            let metadata = Rc::new(MetadataStore::open(dir.path(), 64 << 20).unwrap());
            let config = Config {
                rank: Rank(rank),
                store_id: rank.into(),
                incarnation: 1,
                journal: Rc::default(),
                deadline: DEADLINE,
                memory_bytes: 64 << 20,
                clock: LogicalClock::starting_at(0),
                buffers: None,
                transport,
                workers: Default::default(),
            };
            let known = load_known(&metadata, ClusterMap::first(count, 2), false).unwrap();
            let (rpc, is_stopped) = (Rpc::new(config, known, &router), Rc::new(Cell::new(false)));
            let (membership, listener) =
                (Membership::load(&router, &rpc, &metadata, Vec::new()), rpc.clone());
            tasks.spawn_local(async move {
                listener.listen(&router);
                membership.run(async {}).await
            });
            let stops = is_stopped.clone();
            spawn_local(poll_fn(move |context| match stops.get() {
                true => Poll::Pending,
                false => pin!(tasks.run_until(pending::<()>())).poll(context),
            }));
            Node { rpc, is_stopped, _dir: dir }
        };
        let nodes = Vec::from_iter((0..).zip(Loopback::network(count)).map(start));
        sleep(DEADLINE).await;
        test(&nodes).await;
    });
}

#[test]
fn nodes_go_on_without_one_after_another_of_the_voters() {
    with_nodes(8, async |nodes| {
        for lost in [0, 2, 4] {
            nodes[lost].is_stopped.set(true);
            sleep(DEADLINE).await;
            for map in nodes[lost + 1..].iter().map(|node| node.rpc.map()) {
                assert!(map.is_out(Rank(lost as u16)));
                assert_eq!(map.primary(Partition(lost as u16)), Rank(lost as u16 + 1));
            }
        }
        assert_eq!(Vec::from_iter(nodes[1].rpc.map().voters()), [1, 3, 5, 6, 7].map(Rank));
    });
}

#[test]
fn without_a_majority_the_map_stays_and_only_half_of_the_voters_are_sure_of_it() {
    with_nodes(4, async |nodes| {
        for (lost, is_sure) in [(&[0, 2][..], true), (&[3], false)] {
            lost.iter().for_each(|rank| nodes[*rank].is_stopped.set(true));
            sleep(3 * DEADLINE).await;
            assert_eq!(*nodes[1].rpc.map(), ClusterMap::first(4, 2));
            assert_eq!(nodes[1].rpc.confirm_standing().await.is_ok(), is_sure);
        }
    });
}
