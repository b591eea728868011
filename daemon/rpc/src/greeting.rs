//! The greeting: the first frame in each direction, in which two daemons say who they are.

use std::io;

use mayfly_base::Wire;
use mayfly_protocol::{Rank, VERSION};
use ring::rand::{SystemRandom, generate};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use crate::endpoint::{Config, Endpoint};
use crate::frame::Frame;
use crate::lanes::LaneKey;
use crate::transport::Connection;

#[derive(Archive, Serialize, Deserialize, Clone, Copy)]
pub(crate) struct Greeting {
    pub(crate) rank: Rank,
    /// Whom the caller wants, or the server answers. All daemons have the same key, so TLS does
    /// not tell one from another.
    to: Rank,
    store_id: u64,
    pub(crate) incarnation: u32,
    /// Counts the caller's connections to this server.
    pub(crate) serial: u64,
    /// See [`Endpoint::clock_us`].
    pub(crate) clock_us: u64,
    pub(crate) lane_key: LaneKey,
}

/// Speaks first, on this daemon's connection number `serial` to `rank`.
pub(crate) async fn greet_server(
    local: &Endpoint,
    connection: &mut Connection,
    rank: Rank,
    serial: u64,
) -> io::Result<Greeting> {
    send(local, connection, rank, serial, LaneKey::default()).await?;
    let theirs = receive(connection).await?;
    if theirs.rank != rank {
        return Err(io::Error::other(format!("node {} answers at its address", theirs.rank)));
    }
    admit(local, theirs)
}

/// Returns the caller's greeting, with the key that it has been given.
pub(crate) async fn greet_caller(
    local: &Endpoint,
    connection: &mut Connection,
) -> io::Result<Greeting> {
    let (theirs, lane_key) = (receive(connection).await?, generate(&SystemRandom::new()));
    let lane_key = lane_key.map_err(|_| io::Error::other("no random numbers"))?.expose();
    send(local, connection, theirs.rank, theirs.serial, lane_key).await?;
    admit(local, Greeting { lane_key, ..theirs })
}

async fn send(
    local: &Endpoint,
    connection: &mut Connection,
    to: Rank,
    serial: u64,
    lane_key: LaneKey,
) -> io::Result<()> {
    let Config { rank, store_id, incarnation, .. } = local.config;
    let greeting =
        Greeting { rank, to, store_id, incarnation, serial, clock_us: local.clock_us(), lane_key };
    let frame = Frame { id: VERSION.into(), message: greeting.encode().into(), ..Frame::default() };
    let mut bytes = Vec::new();
    frame.put_head(&mut bytes);
    connection.writer.write_all(&bytes).await?;
    connection.writer.flush().await
}

async fn receive(connection: &mut Connection) -> io::Result<Greeting> {
    let Frame { id: version, message, .. } = Frame::read(&mut connection.reader, None).await?;
    if version != u64::from(VERSION) {
        let reason = format!("it speaks protocol {version}, and this daemon {VERSION}");
        return Err(io::Error::other(reason));
    }
    Greeting::decode(&message).map_err(io::Error::other)
}

/// Refuses a daemon that wants another, or has come back without its data.
fn admit(local: &Endpoint, theirs: Greeting) -> io::Result<Greeting> {
    let Greeting { rank, to, store_id, .. } = theirs;
    if rank.0 >= local.config.map.nodes() {
        return Err(io::Error::other(format!("this instance has no node {rank}")));
    }
    if to != local.config.rank {
        return Err(io::Error::other(format!("node {rank} wants node {to}")));
    }
    if *local.store_ids.borrow_mut().entry(rank).or_insert(store_id) != store_id {
        return Err(io::Error::other(format!("node {rank} has lost its scratch")));
    }
    local.mark_up(rank);
    Ok(theirs)
}
