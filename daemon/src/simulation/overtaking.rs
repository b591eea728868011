//! Scenes in which one message overtakes another, or a read meets a write that was lost.

use std::time::Duration;

use libc::{O_CREAT, O_RDONLY, O_RDWR};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{AttrChange, Errno, Rank};
use mayfly_storage::chunks::{Content, Extent};
use tokio::time::sleep;

use super::assert_nothing_leaks;
use super::cluster::{DEADLINE, Setup, simulate};
use super::faults::Fault;
use super::scenes::{NODES, chunk_on, name_after, name_on};
use super::script::noise;

const MOMENT: Duration = Duration::from_millis(200);
const OWNER: Rank = Rank(0);

fn resize(size: u64) -> AttrChange {
    AttrChange { size: Some(size), ..AttrChange::default() }
}

#[test]
fn a_size_that_a_truncation_has_overtaken_shows_no_zeros() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (name, reader) = (name_on(OWNER), cluster.program(Rank(1)));
        let writer = cluster.program(OWNER).open(&name, O_CREAT | O_RDWR).await.unwrap();
        let file = reader.open(&name, O_RDONLY).await.unwrap();
        writer.write(0, noise(0, 10)).await.unwrap();
        writer.commit().await.unwrap();
        // Only the reader has a connection, so the owner's calls take a new one, past its replies.
        cluster.network.drop_all(OWNER, reader.rank);
        reader.stat(&name_after(OWNER, "missing")).await.unwrap_err();
        cluster.network.stall(OWNER, reader.rank, 5 * MOMENT);
        let truncate = async {
            sleep(MOMENT).await;
            writer.change(resize(0)).await.unwrap();
        };
        let read = file.call(async |node, ino| node.vfs.reader.read(ino, 0, 10).await);
        assert_eq!(tokio::join!(read, truncate).0.unwrap(), [0u8; 0][..]);
    });
}

#[test]
fn neither_a_read_nor_a_mapping_passes_over_a_write_that_was_lost() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (writer, owner) = (Rank(1), Rank(2));
        let file = cluster.program(writer).open(&name_on(OWNER), O_CREAT | O_RDWR).await.unwrap();
        let offset = chunk_on(file.ino, owner) * CHUNK_BYTES;
        for offset in [0, offset] {
            file.write(offset, noise(0, 10)).await.unwrap();
        }
        file.commit().await.unwrap();
        let write = async {
            file.write(offset, noise(1, 10)).await.unwrap();
            assert_eq!(file.commit().await.unwrap_err().errno, Errno::EIO);
        };
        tokio::join!(biased; cluster.suffer(Fault::Pair, [writer, owner], DEADLINE), write);
        sleep(DEADLINE / 10).await;
        assert_eq!(file.read(offset, 10).await.unwrap_err().errno, Errno::EIO);
        assert_eq!(file.map(offset, 10, false).await.unwrap_err().errno, Errno::EIO);
        assert_eq!(file.read(0, 10).await.unwrap(), noise(0, 10));
    });
}

#[test]
fn a_file_that_was_read_from_the_second_copy_leaves_no_image() {
    simulate(Setup::ample(NODES, 2), async |cluster| {
        let (name, owner, reader) = (name_on(Rank(1)), Rank(1), cluster.program(Rank(3)));
        cluster.program(owner).write_file(&name, noise(0, 10)).await.unwrap();
        let read = async { assert_eq!(reader.read_file(&name).await.unwrap(), noise(0, 10)) };
        tokio::join!(biased; cluster.suffer(Fault::Pair, [owner, reader.rank], 2 * DEADLINE), read);
        sleep(DEADLINE / 10).await;
        assert_nothing_leaks(cluster).await;
    });
}

#[test]
fn a_recall_that_crosses_a_release_leaves_no_image() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (name, maker) = (name_on(OWNER), Rank(1));
        cluster.program(maker).write_file(&name, noise(0, 10)).await.unwrap();
        cluster.network.stall(maker, OWNER, 10 * MOMENT);
        sleep(5 * MOMENT).await;
        let file = cluster.program(OWNER).open(&name, O_RDWR).await.unwrap();
        file.change(AttrChange { mode: Some(0o640), ..AttrChange::default() }).await.unwrap();
        sleep(10 * MOMENT).await;
        // The maker's image now serves a chunk, which no deletion looks for once it is cut off.
        file.write(chunk_on(file.ino, maker) * CHUNK_BYTES, noise(0, 10)).await.unwrap();
        file.change(resize(0)).await.unwrap();
        drop(file);
        assert_nothing_leaks(cluster).await;
    });
}

#[test]
fn a_write_past_the_end_of_a_mappers_image_does_not_pass_for_a_truncation() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let name = name_on(OWNER);
        let mapped = cluster.program(Rank(1)).open(&name, O_CREAT | O_RDWR).await.unwrap();
        mapped.write(0, noise(0, 10)).await.unwrap();
        mapped.map(0, 10, true).await.unwrap();
        let offset = chunk_on(mapped.ino, Rank(3)) * CHUNK_BYTES;
        // The commit flushes it and looks at the backing file's length, before anything has extended that.
        cluster.post(Rank(1), mapped.ino, Extent { offset, content: Content::Data(noise(1, 10)) });
        mapped.commit().await.unwrap();
        let reader = cluster.program(OWNER).open(&name, O_RDONLY).await.unwrap();
        assert_eq!(reader.read(offset, 20).await.unwrap(), noise(1, 10));
    });
}

#[test]
fn a_paused_writer_is_told_that_a_new_mapper_has_overtaken_its_write() {
    simulate(Setup::ample(NODES, 1), async |cluster| {
        let (name, paused) = (name_on(OWNER), Rank(1));
        cluster.program(OWNER).write_file(&name, "..".into()).await.unwrap();
        let written = cluster.program(paused).open(&name, O_RDWR).await.unwrap();
        let mapped = cluster.program(Rank(2)).open(&name, O_RDWR).await.unwrap();
        mapped.map(0, 2, false).await.unwrap();
        written.write(0, "w".into()).await.unwrap();
        written.call(async |node, ino| node.vfs.writer.flush(ino).await).await.unwrap();
        let store = async {
            mapped.map(0, 2, true).await.unwrap();
            mapped.write_backing_file(1, b"m");
            mapped.commit().await.unwrap();
        };
        tokio::join!(biased; cluster.pause(paused, DEADLINE / 2), store);
        assert_eq!(written.commit().await.unwrap_err().errno, Errno::EIO);
        assert_eq!(mapped.read(0, 2).await.unwrap(), b".m");
    });
}
