//! The secret and the addresses by which the daemons of an instance trust and find each other.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ring::digest::{SHA256, digest};

use crate::host::random;

const SECRET_BYTES_MIN: usize = 16;

/// What lets the daemons of an instance find and trust each other.
pub(crate) struct Membership {
    pub(super) secret: [u8; 32],
    /// For each rank, its possible addresses; or nothing, if the keepers are to report them.
    pub(crate) peers: Option<Vec<Vec<String>>>,
}

impl Membership {
    pub(super) fn fresh() -> Result<Membership> {
        Ok(Membership { secret: random::bytes()?, peers: None })
    }

    /// For nodes that each have a launcher of their own, and share a file with the secret.
    pub(crate) fn of_peers(peers: &[(String, u16)], secret_file: &Path) -> Result<Membership> {
        let peers = peers.iter().map(|(host, port)| vec![format!("{host}:{port}")]).collect();
        Ok(Membership { secret: read_secret(secret_file)?, peers: Some(peers) })
    }

    /// The same members with another secret, which follows from this one and `name`.
    pub(super) fn derive(self, name: &str) -> Membership {
        Membership { secret: sha256(&[&self.secret, name.as_bytes()].concat()), ..self }
    }
}

fn read_secret(path: &Path) -> Result<[u8; 32]> {
    let shown = path.display();
    let context = || format!("cannot read the secret {shown}");
    let metadata = path.metadata().with_context(context)?;
    ensure!(
        metadata.permissions().mode() & 0o077 == 0,
        "others can use the secret {shown}; make a new one with mode 600"
    );
    let secret = std::fs::read(path).with_context(context)?;
    ensure!(
        secret.len() >= SECRET_BYTES_MIN,
        "the secret {shown} is under {SECRET_BYTES_MIN} bytes"
    );
    // An editor on one machine may add a line end that the others lack.
    Ok(sha256(secret.trim_ascii()))
}

fn sha256(bytes: &[u8]) -> [u8; 32] {
    digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn secrets_follow_from_the_file_as_in_every_release() {
        let hex = |secret: [u8; 32]| secret.map(|byte| format!("{byte:02x}")).concat();
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(b"0123456789abcdef\r\n").unwrap();
        let membership = Membership::of_peers(&[], file.path()).unwrap();
        assert_eq!(
            hex(membership.secret),
            "9f9f5111f7b27a781f1f1ddde5ebc2dd2b796bfc7365c9c28b548e564176929f"
        );
        assert_eq!(
            hex(membership.derive("rescue-1").secret),
            "3cb20647db8205943c44a7b29dbddaa863aa281a9001765e9cd398fb1c7480a1"
        );
    }
}
