//! The greeting: the first frame in each direction, in which two daemons say who they are.

use std::io;

use mayfly_base::Wire;
use mayfly_cluster::Epoch;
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
    pub(crate) store_id: u64,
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
    let theirs = receive(local, connection).await?;
    if theirs.rank != rank {
        return Err(io::Error::other(format!("node {} answers at its address", theirs.rank)));
    }
    let theirs = admit(local, theirs)?;
    match local.roster.store_of(rank) == Some(theirs.store_id) {
        true => Ok(theirs),
        false => Err(has_lost_scratch(rank)),
    }
}

/// Returns the caller's greeting, with the key that it has been given.
pub(crate) async fn greet_caller(
    local: &Endpoint,
    connection: &mut Connection,
) -> io::Result<Greeting> {
    let (theirs, lane_key) = (receive(local, connection).await?, generate(&SystemRandom::new()));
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
    let mut frame =
        Frame { id: VERSION.into(), message: greeting.encode().into(), ..Frame::default() };
    local.roster.complete(&mut frame, &Epoch::FIRST.into());
    let mut bytes = Vec::new();
    frame.put_head(&mut bytes);
    connection.writer.write_all(&bytes).await?;
    connection.writer.flush().await
}

async fn receive(local: &Endpoint, connection: &mut Connection) -> io::Result<Greeting> {
    let frame = Frame::read(&mut connection.reader, None).await?;
    if frame.id != u64::from(VERSION) {
        let reason = format!("it speaks protocol {}, and this daemon {VERSION}", frame.id);
        return Err(io::Error::other(reason));
    }
    local.roster.take_in(&frame)?;
    Greeting::decode(&frame.message).map_err(io::Error::other)
}

fn has_lost_scratch(rank: Rank) -> io::Error {
    io::Error::other(format!("node {rank} has lost its scratch"))
}

/// Refuses a daemon that wants another, or has come back without its data and cannot apply anew.
fn admit(local: &Endpoint, theirs: Greeting) -> io::Result<Greeting> {
    let Greeting { rank, to, store_id, .. } = theirs;
    if rank == local.config.rank || rank.0 >= local.roster.map().nodes() {
        return Err(io::Error::other(format!("this instance has no node {rank}")));
    }
    if to != local.config.rank {
        return Err(io::Error::other(format!("node {rank} wants node {to}")));
    }
    local.roster.meet(rank, store_id).map_err(io::Error::other)?;
    if local.roster.store_of(rank) == Some(store_id) {
        local.mark_up(rank);
    } else if !local.roster.has_failover() {
        return Err(has_lost_scratch(rank));
    }
    Ok(theirs)
}
