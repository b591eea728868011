//! Runs of reads as FUSE makes them, which are served from chunks that were fetched ahead.

use libc::{O_CREAT, O_RDWR};
use mayfly_protocol::limits::CHUNK_BYTES;
use mayfly_protocol::{AttrChange, Rank};

use super::cluster::{Setup, simulate};
use super::script::noise;

const READ_BYTES: usize = 128 << 10;
const NODES: u16 = 2;

#[test]
fn a_run_of_reads_shows_each_change_that_is_made_ahead_of_it() {
    for seed in 0..6 {
        let setup = Setup { seed, is_drained: seed % 2 == 0, ..Setup::ample(NODES, 1) };
        simulate(setup, async |cluster| {
            let open = async |rank| cluster.program(Rank(rank)).open("f", O_CREAT | O_RDWR).await;
            let files = [open(0).await.unwrap(), open(1).await.unwrap()];
            let mut model = Vec::from_iter((0..5).map(|salt| noise(salt, CHUNK_BYTES))).concat();
            let mut random = cluster.random();
            files[0].write(0, model.clone().into()).await.unwrap();
            files[0].commit().await.unwrap();
            for offset in (0..).step_by(READ_BYTES) {
                let (start, length) = (offset as u64, READ_BYTES as u64);
                let read = files[0]
                    .call(async move |node, ino| node.vfs.reader.read(ino, start, length).await);
                let end = model.len().min(offset + READ_BYTES);
                assert!(read.await.unwrap() == model[offset..end], "seed {seed}, at {offset}");
                if end + 100 >= model.len() {
                    break;
                }
                let (writer, bytes) = (&files[random.usize(..2)], noise(1 + start / length, 100));
                let place = random.usize(end..(model.len() - 100).min(end + 2 * READ_BYTES));
                match random.u8(..8) {
                    0 => {
                        writer.append(bytes.clone()).await.unwrap();
                        model.extend_from_slice(&bytes);
                    }
                    1 => {
                        for size in [model.len() - 100, model.len()] {
                            let change =
                                AttrChange { size: Some(size as u64), ..AttrChange::default() };
                            writer.change(change).await.unwrap();
                            model.resize(size, 0);
                        }
                    }
                    // A mapping ends the streams for good.
                    2 if seed >= 4 => {
                        writer.map(0, model.len() as u64, true).await.unwrap();
                        writer.write_backing_file(place as u64, &bytes);
                        writer.end_writable_mapping();
                        model[place..][..100].copy_from_slice(&bytes);
                    }
                    3 | 4 => {
                        writer.write(place as u64, bytes.clone()).await.unwrap();
                        model[place..][..100].copy_from_slice(&bytes);
                    }
                    _ => continue,
                }
                writer.commit().await.unwrap();
            }
        });
    }
}
