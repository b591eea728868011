//! The handshake: each side proves that it knows the job's secret, on a fresh challenge.
//!
//! Both send a greeting of fixed size, and then a MAC over both greetings and their role. Nothing
//! else is read before that. It authenticates the connection; it does not encrypt or sign what
//! follows.

use std::io;

use hmac::{Hmac, KeyInit, Mac};
use mayfly_protocol::{Rank, VERSION};
use sha2::Sha256;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::transport::Connection;

const MAGIC: &[u8; 8] = b"mayflyfs";
/// Magic, version, rank, birth and nonce.
const GREETING_BYTES: usize = 8 + 4 + 2 + 8 + 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Caller,
    Server,
}

/// Who is at one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Party {
    pub(super) rank: Rank,
    /// Drawn when the daemon's scratch was set up: it changes if the daemon has lost its data.
    pub(super) birth: u64,
}

fn refusal(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, reason.into())
}

/// Returns the other party once it has proved itself.
pub(super) async fn shake(
    connection: &mut Connection,
    secret: &[u8; 32],
    me: Party,
    role: Role,
) -> io::Result<Party> {
    let mut nonce = [0; 16];
    getrandom::fill(&mut nonce).map_err(|error| io::Error::other(error.to_string()))?;
    let mine = [
        &MAGIC[..],
        &VERSION.to_le_bytes(),
        &me.rank.0.to_le_bytes(),
        &me.birth.to_le_bytes(),
        &nonce,
    ]
    .concat();
    connection.writer.write_all(&mine).await?;
    let mut theirs = [0; GREETING_BYTES];
    connection.reader.read_exact(&mut theirs).await?;
    let party = parse(&theirs).await?;

    let greetings = if role == Role::Caller { [&mine[..], &theirs] } else { [&theirs[..], &mine] };
    let proof = |by_server: bool| {
        let mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes any key");
        mac.chain_update([u8::from(by_server)])
            .chain_update(greetings[0])
            .chain_update(greetings[1])
    };
    let my_proof = proof(role == Role::Server).finalize().into_bytes();
    // The server proves itself last, so a stranger gets nothing to guess the secret from.
    if role == Role::Caller {
        connection.writer.write_all(&my_proof).await?;
    }
    let mut their_proof = [0; 32];
    connection.reader.read_exact(&mut their_proof).await?;
    proof(role == Role::Caller)
        .verify_slice(&their_proof)
        .map_err(|_| refusal("it does not know this job's secret"))?;
    if role == Role::Server {
        connection.writer.write_all(&my_proof).await?;
    }
    Ok(party)
}

async fn parse(greeting: &[u8]) -> io::Result<Party> {
    let mut rest = greeting.strip_prefix(MAGIC).ok_or_else(|| refusal("it is no Mayfly daemon"))?;
    match rest.read_u32_le().await? {
        VERSION => {
            Ok(Party { rank: Rank(rest.read_u16_le().await?), birth: rest.read_u64_le().await? })
        }
        other => Err(refusal(format!("it speaks protocol {other}, and this daemon {VERSION}"))),
    }
}
