//! Plain TCP between the nodes, which shows what their links can carry.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Sends `buffer` `count` times to each of the `peers` nodes after `node`, and receives as much.
pub(super) fn exchange(
    addresses: &[String],
    node: usize,
    peers: usize,
    count: u64,
    buffer: &[u8],
) -> Result<()> {
    let listener = TcpListener::bind(&addresses[node])?;
    let outgoing = (1..=peers).map(|step| connect(&addresses[(node + step) % addresses.len()]));
    let outgoing = outgoing.collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let send = |mut stream: TcpStream| {
            scope.spawn(move || Ok((0..count).try_for_each(|_| stream.write_all(buffer))?))
        };
        let mut transfers: Vec<_> = outgoing.into_iter().map(send).collect();
        for stream in listener.incoming().take(peers) {
            transfers.push(scope.spawn(move || {
                let mut stream = io::BufReader::with_capacity(buffer.len(), stream?);
                let received = io::copy(&mut stream, &mut io::sink())?;
                ensure!(received == count * buffer.len() as u64, "a stream has ended early");
                Ok(())
            }));
        }
        transfers
            .into_iter()
            .try_for_each(|it| it.join().ok().context("a transfer has panicked")?)
    })
}

/// Waits for the other node to listen.
fn connect(address: &str) -> Result<TcpStream> {
    let began = Instant::now();
    loop {
        match TcpStream::connect(address) {
            Err(_) if began.elapsed() < CONNECT_TIMEOUT => thread::sleep(Duration::from_millis(1)),
            outcome => return outcome.with_context(|| format!("cannot reach {address}")),
        }
    }
}
