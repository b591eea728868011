//! The greeting: the first frame in each direction, in which two daemons say who they are.

use std::io;

use mayfly_protocol::{Rank, VERSION};
use rkyv::{Archive, Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use super::frame::Frame;
use super::transport::Connection;
use crate::node::Node;
use crate::wire::Wire;

#[derive(Archive, Serialize, Deserialize, Clone, Copy)]
pub(super) struct Greeting {
    pub(super) rank: Rank,
    /// Whom the caller wants, or the server answers. All daemons have the same key, so TLS does
    /// not tell one from another.
    to: Rank,
    /// Drawn when the daemon's scratch was set up: it changes if the daemon has lost its data.
    birth: u64,
    pub(super) incarnation: u32,
    /// Counts the caller's connections to this server.
    pub(super) serial: u64,
    /// See [`Node::clock_us`].
    pub(super) clock_us: u64,
}

impl Node {
    /// Speaks first, on this daemon's connection number `serial` to `rank`.
    pub(super) async fn greet_server(
        &self,
        connection: &mut Connection,
        rank: Rank,
        serial: u64,
    ) -> io::Result<Greeting> {
        self.say_greeting(connection, rank, serial).await?;
        let theirs = hear_greeting(connection).await?;
        if theirs.rank != rank {
            return Err(io::Error::other(format!("node {} answers at its address", theirs.rank)));
        }
        self.admit(theirs)
    }

    pub(super) async fn greet_caller(&self, connection: &mut Connection) -> io::Result<Greeting> {
        let theirs = hear_greeting(connection).await?;
        self.say_greeting(connection, theirs.rank, theirs.serial).await?;
        self.admit(theirs)
    }

    async fn say_greeting(
        &self,
        connection: &mut Connection,
        to: Rank,
        serial: u64,
    ) -> io::Result<()> {
        let (birth, incarnation) = (self.identity.birth, self.identity.incarnation);
        let clock_us = self.clock_us();
        let greeting = Greeting { rank: self.rank(), to, birth, incarnation, serial, clock_us };
        let frame =
            Frame { id: VERSION.into(), message: greeting.encode().into(), ..Frame::default() };
        let mut bytes = Vec::new();
        frame.put_head(&mut bytes);
        connection.writer.write_all(&bytes).await?;
        connection.writer.flush().await
    }

    /// Refuses a daemon that wants another, or has come back without its data.
    fn admit(&self, theirs: Greeting) -> io::Result<Greeting> {
        let Greeting { rank, to, birth, .. } = theirs;
        if rank.0 >= self.settings.nodes {
            return Err(io::Error::other(format!("this instance has no node {rank}")));
        }
        if to != self.rank() {
            return Err(io::Error::other(format!("node {rank} wants node {to}")));
        }
        let peer = self.peers.get(rank);
        if peer.birth.get().is_some_and(|known| known != birth) {
            return Err(io::Error::other(format!("node {rank} has lost its scratch")));
        }
        peer.birth.set(Some(birth));
        if peer.down.take().is_some() {
            tracing::info!("node {rank} is back");
        }
        Ok(theirs)
    }
}

async fn hear_greeting(connection: &mut Connection) -> io::Result<Greeting> {
    let Frame { id: version, message, .. } = Frame::read(&mut connection.reader, None).await?;
    if version != u64::from(VERSION) {
        let reason = format!("it speaks protocol {version}, and this daemon {VERSION}");
        return Err(io::Error::other(reason));
    }
    Greeting::decode(&message).map_err(io::Error::other)
}
