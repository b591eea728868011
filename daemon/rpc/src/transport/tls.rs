//! TLS 1.3 between daemons, with both ends pinned to the job's secret.
//!
//! rustls has no pre-shared keys. So every daemon derives the same Ed25519 key pair from the
//! secret, presents it as a raw public key (RFC 7250), and accepts no other.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use ring::hmac;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::ring::{cipher_suite, sign};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

/// What precedes the seed in the PKCS #8 form of an Ed25519 key (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
/// rustls asks for 4 KiB at a time, which must not cost a system call each.
const READ_BUFFER_BYTES: usize = 64 << 10;
/// So much is encrypted for one system call.
const WRITE_BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub(super) struct Tls {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

impl Tls {
    pub(super) fn new(secret: &[u8; 32]) -> Result<Tls, Error> {
        let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"mayfly tls key");
        let key = sign::any_eddsa_type(&[PKCS8_PREFIX, seed.as_ref()].concat().into())?;
        let public = key.public_key().expect("an Ed25519 key has a public half").into_owned();
        let key = Arc::new(CertifiedKey::new(vec![public.to_vec().into()], key));
        let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
        #[allow(deprecated, reason = "the successor, aws-lc, takes minutes to build")]
        let ring = rustls::crypto::ring::default_provider();
        let provider = Arc::new(CryptoProvider { cipher_suites, ..ring });
        let pin = Arc::new(Pin { public, algorithms: provider.signature_verification_algorithms });

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(pin.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                key.clone(),
            )));
        client.resumption = Resumption::disabled();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(pin)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        server.send_tls13_tickets = 0;
        Ok(Tls { connector: Arc::new(client).into(), acceptor: Arc::new(server).into() })
    }

    pub(super) async fn connect<S: Stream>(
        &self,
        stream: S,
    ) -> io::Result<TlsStream<BufReader<S>>> {
        // The key says who answers. A name would only travel in the clear.
        let nobody = ServerName::from(std::net::IpAddr::from(Ipv4Addr::UNSPECIFIED));
        let mut stream = self.connector.connect(nobody, buffered(stream)).await?;
        stream.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER_BYTES));
        Ok(stream.into())
    }

    pub(super) async fn accept<S: Stream>(&self, stream: S) -> io::Result<TlsStream<BufReader<S>>> {
        let mut stream = self.acceptor.accept(buffered(stream)).await?;
        stream.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER_BYTES));
        Ok(stream.into())
    }
}

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + 'static> Stream for S {}

fn buffered<S: Stream>(stream: S) -> BufReader<S> {
    BufReader::with_capacity(READ_BUFFER_BYTES, stream)
}

/// Accepts the holder of the job's key, at either end.
#[derive(Debug)]
struct Pin {
    public: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Pin {
    fn check(&self, presented: &CertificateDer) -> Result<(), Error> {
        let stranger = || Error::General("it does not know this job's secret".into());
        (presented[..] == self.public[..]).then_some(()).ok_or_else(stranger)
    }
}

/// The methods that rustls asks of both kinds of verifier.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _message: &[u8],
            _presented: &CertificateDer,
            _signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _presented: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &self.public, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pin {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        _intermediates: &[CertificateDer],
        _name: &ServerName,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for Pin {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer,
        _intermediates: &[CertificateDer],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}

#[cfg(test)]
mod tests {
    use futures::future::join;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, split};

    use super::*;

    const TEXT: &[u8] = b"the name of a secret project";

    fn tls(secret: u8) -> Tls {
        Tls::new(&[secret; 32]).unwrap()
    }

    /// Whether the server hears `TEXT` from the caller, and whether the caller hears it back.
    async fn echo(caller: Tls, server: Tls, ends: (DuplexStream, DuplexStream)) -> (bool, bool) {
        async fn pass(mut end: impl Stream, speaks_first: bool) -> io::Result<()> {
            let mut heard = [0; TEXT.len()];
            for speaks in [speaks_first, !speaks_first] {
                if speaks {
                    end.write_all(TEXT).await?;
                    end.flush().await?;
                } else {
                    end.read_exact(&mut heard).await?;
                    assert_eq!(heard, TEXT);
                }
            }
            Ok(())
        }
        let call = async { pass(caller.connect(ends.0).await?, true).await };
        let serve = async { pass(server.accept(ends.1).await?, false).await };
        let (served, called) = join(serve, call).await;
        (served.is_ok(), called.is_ok())
    }

    /// Passes bytes on, with a bit of the one at `flipped` changed. Returns what it has passed.
    async fn relay(from: impl AsyncRead, to: impl AsyncWrite, flipped: usize) -> Vec<u8> {
        let (mut from, mut to, mut seen) = (Box::pin(from), Box::pin(to), Vec::new());
        // A damaged length makes the receiver wait for bytes that never come.
        let wait = std::time::Duration::from_secs(1);
        while let Ok(Ok(byte)) = tokio::time::timeout(wait, from.read_u8()).await {
            _ = to.write_u8(byte ^ u8::from(seen.len() == flipped)).await;
            seen.push(byte);
        }
        _ = to.shutdown().await;
        seen
    }

    async fn echo_through_relay(flipped: [usize; 2]) -> ((bool, bool), [Vec<u8>; 2]) {
        let ((caller, near), (far, server)) = (duplex(4096), duplex(4096));
        let ((from_caller, to_caller), (from_server, to_server)) = (split(near), split(far));
        let relays = join(
            relay(from_caller, to_server, flipped[0]),
            relay(from_server, to_caller, flipped[1]),
        );
        let (heard, seen) = join(echo(tls(1), tls(1), (caller, server)), relays).await;
        (heard, seen.into())
    }

    #[tokio::test]
    async fn each_end_insists_on_the_jobs_key() {
        assert_eq!(echo(tls(1), tls(1), duplex(4096)).await, (true, true));
        assert_eq!(echo(tls(1), tls(2), duplex(4096)).await, (false, false));

        // The public half is no secret: any caller is shown it.
        let member = tls(1).connector.config().clone();
        let key = |config: &ClientConfig| {
            config.client_auth_cert_resolver.resolve(&[], &[SignatureScheme::ED25519]).unwrap()
        };
        let other = key(tls(2).connector.config());
        for shown in [&other, &key(&member)] {
            let forged = Arc::new(CertifiedKey::new(shown.cert.clone(), other.key.clone()));
            let mut client = (*member).clone();
            client.client_auth_cert_resolver =
                Arc::new(AlwaysResolvesClientRawPublicKeys::new(forged.clone()));
            let mut server = (**tls(1).acceptor.config()).clone();
            server.cert_resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(forged));
            let stranger =
                Tls { connector: Arc::new(client).into(), acceptor: Arc::new(server).into() };
            assert_eq!(echo(stranger.clone(), tls(1), duplex(4096)).await, (false, false));
            assert_eq!(echo(tls(1), stranger, duplex(4096)).await, (false, false));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_relay_reads_nothing_and_what_it_changes_is_not_heard() {
        let (heard, seen) = echo_through_relay([usize::MAX; 2]).await;
        assert_eq!(heard, (true, true));
        for (direction, seen) in seen.iter().enumerate() {
            assert!(!seen.windows(6).any(|bytes| TEXT.windows(6).any(|text| text == bytes)));
            // The first records' version fields count for nothing; `echo` checks what is heard.
            for place in (0..seen.len()).step_by(7).chain(seen.len() - TEXT.len()..seen.len()) {
                let mut flipped = [usize::MAX; 2];
                flipped[direction] = place;
                let ((_, answered), _) = echo_through_relay(flipped).await;
                assert!(!answered || place < seen.len() - TEXT.len(), "{direction}: {place}");
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_recording_opens_nothing() {
        let (_, recordings) = echo_through_relay([usize::MAX; 2]).await;
        for recording in recordings {
            let play = async || {
                let (mut stranger, end) = duplex(4096);
                stranger.write_all(&recording).await.unwrap();
                stranger.shutdown().await.unwrap();
                (stranger, end)
            };
            let ((_open, server), (_also_open, caller)) = (play().await, play().await);
            assert!(tls(1).accept(server).await.is_err());
            assert!(tls(1).connect(caller).await.is_err());
        }
    }
}
