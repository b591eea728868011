//! Two nodes with no daemon around them, whose programs are the tests.

use std::fs;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use mayfly_base::Background;
use mayfly_base::clock::LogicalClock;
use mayfly_base::shared_memory::Shared;
use mayfly_cluster::ClusterMap;
use mayfly_membership::Membership;
use mayfly_protocol::{Errno, Ino, Rank};
use mayfly_rpc::transport::Loopback;
use mayfly_rpc::{Config, Known, Router, Rpc};
use mayfly_server::client::Ops;
use mayfly_server::{Dependencies, Server};
use mayfly_storage::chunks::{ChunkStore, Limits};
use mayfly_storage::device::LocalDevice;
use mayfly_storage::metadata::MetadataStore;
use mayfly_vfs::{Caller, Vfs};

use crate::{Location, Options, Settings, Staging, Totals};

/// Runs `test` with one node's staging, the other's file system, and a directory that holds `source`.
fn with_two(test: impl AsyncFnOnce(&Staging, &Vfs, &Path)) {
    crate::run_blocking_calls_inline();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    tokio::task::LocalSet::new().block_on(&runtime.unwrap(), async {
        let (top, mut nodes, memory_bytes) = (tempfile::tempdir().unwrap(), Vec::new(), 64 << 20);
        for (rank, transport) in (0..).map(Rank).zip(Loopback::network(2)) {
            let (scratch, router) = (top.path().join(rank.to_string()), Router::new());
            fs::create_dir(&scratch).unwrap();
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
            let metadata = Rc::new(MetadataStore::open(&scratch, memory_bytes).unwrap());
            let limits = Limits {
                rank,
                placement: map.placement(),
                capacity_bytes: 1 << 30,
                copies: 1,
                open_files: 4,
            };
            let device = Rc::new(LocalDevice::open(&scratch, 0).unwrap());
            let chunks = Rc::new(ChunkStore::open(vec![device], &metadata, limits).unwrap());
            let (rpc, background) =
                (Rpc::new(config, Known::fixed(map), &router), Background::default());
            let (ops, membership) =
                (Rc::new(Ops::new(&rpc)), Membership::load(&router, &rpc, &metadata, Vec::new()));
            rpc.listen(&router);
            let dependencies =
                Dependencies { rpc, metadata, chunks, ops, background, memory_bytes };
            let server = Server::load(&router, &dependencies, &membership.proposer).unwrap();
            let shared = Shared::map(&tempfile::tempfile().unwrap()).unwrap();
            let vfs = Vfs::load(&router, &dependencies, shared, 1).unwrap();
            let settings = Settings { scratch, secret: [1; 32], store_id: 1, is_rescue: false };
            let staging =
                Staging::load(&router, &dependencies, &vfs, server.change_signal(), settings);
            server.recover(&router).await;
            nodes.push((staging.unwrap(), vfs));
        }
        fs::create_dir_all(top.path().join("source/sub")).unwrap();
        fs::write(top.path().join("source/small"), "abc").unwrap();
        fs::write(top.path().join("source/sub/large"), large()).unwrap();
        test(&nodes[1].0, &nodes[0].1, top.path()).await;
    });
}

fn large() -> Vec<u8> {
    (0..9 << 17).flat_map(u64::to_le_bytes).collect()
}

fn at(top: &Path, name: &str) -> Location {
    Location::Path(top.join(name).into())
}

#[test]
fn a_tree_comes_back_with_its_manifest_and_is_not_copied_twice() {
    with_two(async |staging, _, top| {
        let options = Options { manifest: Some(top.join("sums").into()), ..Options::default() };
        let all = Totals { files: 2, bytes: 3 + (9 << 20) };
        let outcome = staging.stage_in(&at(top, "source"), b"data", &options, |_| ()).await;
        assert_eq!((outcome.is_complete(), outcome.copied), (true, all));
        for (copied, unchanged) in [(all, Totals::default()), (Totals::default(), all)] {
            let outcome = staging.stage_out(b"data", &at(top, "out"), &options, |_| ()).await;
            assert_eq!(
                (outcome.error, outcome.copied, outcome.unchanged),
                (None, copied, unchanged)
            );
        }
        assert!(fs::read(top.join("out/sub/large")).unwrap() == large());
        let line = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad  small\n";
        assert!(fs::read_to_string(top.join("sums")).unwrap().contains(line));
    });
}

#[test]
fn a_drain_follows_a_rename() {
    with_two(async |staging, vfs, top| {
        let (options, caller) = (Options::default(), Caller::owner());
        staging.start_drain(b"", &at(top, "out"), &options).await.unwrap();
        staging.stage_in(&at(top, "source/small"), b"tmp", &options, |_| ()).await;
        assert!(staging.wait_for_drains().await.is_complete());
        assert_eq!(fs::read(top.join("out/tmp")).unwrap(), b"abc");
        vfs.names.rename(&caller, (Ino::ROOT, b"tmp"), (Ino::ROOT, b"last"), 0).await.unwrap();
        assert!(staging.wait_for_drains().await.is_complete());
        let names = fs::read_dir(top.join("out")).unwrap().map(|it| it.unwrap().file_name());
        assert_eq!(Vec::from_iter(names), ["last"]);
    });
}

#[test]
fn a_dataset_can_be_read_but_not_changed() {
    with_two(async |staging, vfs, top| {
        let caller = Caller::owner();
        staging.attach_dataset(&at(top, "source"), b"data", &Options::default()).await.unwrap();
        let ino = vfs.resolve(&caller, Ino::ROOT, b"data/sub/large", true).await.unwrap().ino;
        assert!(vfs.reader.read_verified(ino, 0, u64::MAX).await.unwrap() == large());
        let refusal = vfs.files.open(&caller, ino, libc::O_WRONLY).await.err();
        assert_eq!(refusal.map(|error| error.errno), Some(Errno::EROFS));
    });
}
