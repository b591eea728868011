//! Two servers with no cache in front of them, asked by their messages.

use std::rc::Rc;
use std::time::Duration;

use mayfly_base::Background;
use mayfly_base::clock::LogicalClock;
use mayfly_cluster::{ClusterMap, Layout};
use mayfly_membership::Membership;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::transport::Loopback;
use mayfly_rpc::{Config, Known, Router, Rpc, Target};
use mayfly_storage::chunks::{BlockRange, ChunkStore, Extent, Limits};
use mayfly_storage::device::LocalDevice;
use mayfly_storage::metadata::{MetadataStore, Op};

use crate::api::*;
use crate::client::{self, Ops};
use crate::{Dependencies, Server};

fn with_two(test: impl AsyncFnOnce(&[Dependencies])) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    tokio::task::LocalSet::new().block_on(&runtime.unwrap(), async {
        let (mut nodes, mut dirs, memory_bytes) = (Vec::new(), Vec::new(), 64 << 20);
        for (rank, transport) in (0..).map(Rank).zip(Loopback::network(2)) {
            let (dir, router, background) =
                (tempfile::tempdir().unwrap(), Router::new(), Background::default());
            let (map, clock) = (ClusterMap::first(2, 2), LogicalClock::starting_at(0));
            let deadline = Duration::from_secs(30);
            let config = Config {
                workers: Default::default(),
                rank,
                store_id: 1,
                incarnation: 1,
                journal: Rc::default(),
                deadline,
                memory_bytes,
                clock,
                buffers: None,
                transport,
            };
            let metadata = Rc::new(MetadataStore::open(dir.path(), memory_bytes).unwrap());
            let limits = Limits {
                rank,
                placement: map.placement(),
                capacity_bytes: 1 << 30,
                copies: 2,
                open_files: 4,
            };
            let device = Rc::new(LocalDevice::open(dir.path(), 0).unwrap());
            let chunks = Rc::new(ChunkStore::open(vec![device], &metadata, limits).unwrap());
            let rpc = Rpc::new(config, Known::fixed(map), &router);
            let (ops, membership) =
                (Rc::new(Ops::new(&rpc)), Membership::load(&router, &rpc, &metadata, Vec::new()));
            rpc.listen(&router);
            nodes.push(Dependencies { rpc, metadata, chunks, ops, background, memory_bytes });
            Server::load(&router, &nodes[rank.index()], &membership.proposer)
                .unwrap()
                .recover(&router)
                .await;
            dirs.push(dir);
        }
        test(&nodes).await;
    });
}

async fn create(rpc: &Rpc, op: Op, name: &Name) -> (Ino, bool) {
    let inode = Inode::new(libc::S_IFREG | 0o644, 0, 0, Vec::new());
    let call = Create { op, name: Some(name.clone()), inode, hold: Hold::Never };
    let (found, created) = rpc.call(name.owner(rpc.placement()), call).await.unwrap();
    (ino_of(found), created)
}

fn ino_of(found: Found) -> Ino {
    match found {
        Found::Here(described) => described.inode.attr.ino,
        Found::Elsewhere(ino) => ino,
    }
}

/// What the primary and the replica say.
async fn lookup(rpc: &Rpc, name: &Name) -> [Result<Ino, Errno>; 2] {
    let ask = async |target: Target| {
        let reply = rpc.call(target, Lookup { name: name.clone(), hold: Hold::Never }).await;
        reply.map(|(found, _)| ino_of(found)).map_err(|error| error.errno)
    };
    let owner = name.owner(rpc.placement());
    [ask(Target::Primary(owner)).await, ask(Target::Replica(owner)).await]
}

#[test]
fn a_rename_between_partitions_is_on_both_copies_when_it_returns() {
    with_two(async |nodes| {
        let (rpc, ops) = (&nodes[0].rpc, &nodes[0].ops);
        let name = |number: u8| Name::new(Ino::ROOT, &[b'a' + number]);
        let from = name(0);
        let to = (1..26)
            .map(name)
            .find(|to| to.owner(rpc.placement()) != from.owner(rpc.placement()))
            .unwrap();
        let (ino, _) = create(rpc, *ops.begin(), &from).await;
        client::rename(rpc, *ops.begin(), from.clone(), to.clone(), true).await.unwrap();
        assert_eq!(lookup(rpc, &from).await, [Err(Errno::ENOENT); 2]);
        assert_eq!(lookup(rpc, &to).await, [Ok(ino); 2]);
    });
}

#[test]
fn a_repeated_unlink_spares_a_newer_file_and_the_first_frees_every_copy() {
    with_two(async |nodes| {
        let (rpc, ops, name) = (&nodes[1].rpc, &nodes[1].ops, Name::new(Ino::ROOT, b"model"));
        let (ino, _) = create(rpc, *ops.begin(), &name).await;
        let extent = Extent::data(0, vec![7; 4 * CHUNK_BYTES as usize].into());
        let mut commit = Commit { ino: ino.0, ..Commit::default() };
        commit.add(extent.range(), true);
        client::write_extents(rpc, (ino, Layout::Hashed), 0, &[extent], None).await.unwrap();
        let inode = rpc.call(ino.partition(), commit).await.unwrap().inode;
        let last =
            client::fetch(rpc, inode.chunks(rpc.placement()).owner(3), &BlockRange::whole(ino, 3))
                .await;
        assert!(last.unwrap() == vec![7; CHUNK_BYTES as usize]);
        let taken = || {
            nodes
                .iter()
                .map(|node| node.chunks.space.usage())
                .map(|it| it.stored_bytes + it.replica_bytes)
                .sum::<u64>()
        };
        assert_eq!(taken(), 8 * CHUNK_BYTES);

        let removal = ops.begin();
        let unlink = || {
            rpc.call(
                name.owner(rpc.placement()),
                Unlink { op: *removal, name: name.clone(), directory: false },
            )
        };
        unlink().await.unwrap();
        assert_eq!(taken(), 0);
        let (newer, created) = create(rpc, *ops.begin(), &name).await;
        unlink().await.unwrap();
        assert_eq!((created, lookup(rpc, &name).await), (true, [Ok(newer); 2]));
    });
}
