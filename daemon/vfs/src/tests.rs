//! Two nodes with no front, whose programs are the tests.

use std::rc::Rc;
use std::time::Duration;

use mayfly_base::Background;
use mayfly_base::clock::LogicalClock;
use mayfly_base::shared_memory::Shared;
use mayfly_cluster::ClusterMap;
use mayfly_membership::Membership;
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::transport::Loopback;
use mayfly_rpc::{Config, Known, Router, Rpc};
use mayfly_server::client::Ops;
use mayfly_server::{Dependencies, Server};
use mayfly_storage::chunks::{ChunkStore, Limits};
use mayfly_storage::device::LocalDevice;
use mayfly_storage::metadata::MetadataStore;

use crate::{Caller, Vfs};

fn with_two(test: impl AsyncFnOnce(&Vfs, &Vfs, &Caller)) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    tokio::task::LocalSet::new().block_on(&runtime.unwrap(), async {
        let (mut nodes, memory_bytes) = (Vec::new(), 64 << 20);
        for (rank, transport) in (0..).map(Rank).zip(Loopback::network(2)) {
            let (dir, router) = (tempfile::tempdir().unwrap(), Router::new());
            let (map, clock, deadline) =
                (ClusterMap::first(2, 1), LogicalClock::starting_at(0), Duration::from_secs(30));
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
                copies: 1,
                open_files: 4,
            };
            let chunks = Rc::new(
                ChunkStore::open(
                    vec![Rc::new(LocalDevice::open(dir.path(), 0).unwrap())],
                    &metadata,
                    limits,
                )
                .unwrap(),
            );
            let (rpc, background) =
                (Rpc::new(config, Known::fixed(map), &router), Background::default());
            let (ops, membership) =
                (Rc::new(Ops::new(&rpc)), Membership::load(&router, &rpc, &metadata, Vec::new()));
            rpc.listen(&router);
            let dependencies =
                Dependencies { rpc, metadata, chunks, ops, background, memory_bytes };
            Server::load(&router, &dependencies, &membership.proposer)
                .unwrap()
                .recover(&router)
                .await;
            let shared = Shared::map(&tempfile::tempfile().unwrap()).unwrap();
            nodes.push((Vfs::load(&router, &dependencies, shared, 1).unwrap(), dir));
        }
        test(&nodes[0].0, &nodes[1].0, &Caller::owner()).await;
    });
}

#[test]
fn a_write_shows_here_at_once_and_elsewhere_when_it_is_committed() {
    with_two(async |here, there, caller| {
        let open = here
            .files
            .create(caller, Ino::ROOT, b"log", libc::O_CREAT | libc::O_RDWR, 0o644)
            .await
            .unwrap();
        let ino = open.attr.ino;
        assert_eq!(there.names.lookup(caller, Ino::ROOT, b"log").await.unwrap().ino, ino);
        for text in ["first", "second"] {
            let before = there.reader.read(ino, 0, 100).await.unwrap();
            here.writer.write(ino, 0, text.into()).await.unwrap();
            assert_eq!(here.attributes.get(ino).await.unwrap().size, text.len() as u64);
            assert_eq!(there.reader.read(ino, 0, 100).await.unwrap(), before);
            here.writer.commit(ino).await.unwrap();
            assert_eq!(there.reader.read(ino, 0, 100).await.unwrap(), text);
        }
    });
}

#[test]
fn an_open_file_outlives_its_name_on_another_node() {
    with_two(async |here, there, caller| {
        let open = here
            .files
            .create(caller, Ino::ROOT, b"shard", libc::O_CREAT | libc::O_RDWR, 0o644)
            .await
            .unwrap();
        let (ino, bytes) = (open.attr.ino, vec![3; 5 * CHUNK_BYTES as usize]);
        here.writer.write(ino, 0, bytes.clone().into()).await.unwrap();
        here.writer.commit(ino).await.unwrap();
        there.names.remove(caller, Ino::ROOT, b"shard", false).await.unwrap();
        assert_eq!(
            here.names.lookup(caller, Ino::ROOT, b"shard").await.unwrap_err().errno,
            Errno::ENOENT
        );
        assert!(here.reader.read_verified(ino, 0, u64::MAX).await.unwrap() == bytes);
        drop(open);
        here.run_background_tasks();
        tokio::time::sleep(Duration::from_secs(1)).await;
        let space = there.files.space().await.unwrap();
        assert_eq!(
            (space.entries, there.attributes.get(ino).await.unwrap_err().errno),
            (0, Errno::ESTALE)
        );
    });
}
