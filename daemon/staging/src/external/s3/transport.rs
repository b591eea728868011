//! The HTTP client under object_store: it gives a request up when it stands still, never for its
//! length, and turns a server's "not now" into a failure of the transport.
//!
//! reqwest's own timeouts count from the start of a request, however well an upload is going.

use std::error::Error;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use reqwest::{Body, Client, NoProxy, Proxy, StatusCode};
use tokio::time::{Instant, timeout, timeout_at};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may be silent.
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// A request that has stalled may be silent for up to this many times as long when it is repeated.
const SILENCE_FACTOR_MAX: u32 = 4;
/// An upload's progress is seen in steps of this size.
const STEP_BYTES: usize = 256 << 10;
/// What may have been taken and still be in buffers.
const SOCKET_BYTES_MAX: usize = 4 << 20;
/// The rate at which that is assumed to leave, on a request's first try.
const BYTES_PER_SECOND_MIN: u32 = 64 << 10;

tokio::task_local! {
    /// How often the current request has been given up for its silence.
    pub(super) static STALLS: u32;
}

#[derive(Debug)]
pub(super) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        client(options)
            .map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })
    }
}

/// Blocks while it loads the system's certificates.
pub(crate) fn client(options: &ClientOptions) -> reqwest::Result<HttpClient> {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "the successor, aws-lc, takes minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let is_set = |key| options.get_config_value(&key).is_some_and(|value| value == "true");
    let mut builder = Client::builder()
        .user_agent(concat!("mayfly/", env!("CARGO_PKG_VERSION")))
        .http1_only()
        .https_only(!is_set(ClientConfigKey::AllowHttp))
        .danger_accept_invalid_certs(is_set(ClientConfigKey::AllowInvalidCertificates))
        .connect_timeout(CONNECT_TIMEOUT)
        // The kernel would take a receiver that is only slow for one that has stopped.
        .tcp_user_timeout(None);
    if is_set(ClientConfigKey::NoSystemCertificates) {
        builder = builder.tls_certs_only([]);
    }
    if let Some(url) = options.get_config_value(&ClientConfigKey::ProxyUrl) {
        let excluded = options.get_config_value(&ClientConfigKey::ProxyExcludes);
        let excluded = excluded.and_then(|hosts| NoProxy::from_string(&hosts));
        builder = builder.proxy(Proxy::all(url)?.no_proxy(excluded));
    }
    if let Some(pem) = options.get_config_value(&ClientConfigKey::ProxyCaCertificate) {
        builder = builder.tls_certs_merge([reqwest::Certificate::from_pem(pem.as_bytes())?]);
    }
    Ok(HttpClient::new(Transport(builder.build()?)))
}

#[derive(Debug)]
struct Transport(Client);

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let factor = 1 << STALLS.try_with(|stalls| *stalls).unwrap_or(0).min(16);
        let silence_max = SILENCE_MAX * factor.min(SILENCE_FACTOR_MAX);
        let (head, body) = request.into_parts();
        let upload = Arc::new(Upload::new());
        let request = self.0.request(head.method, head.uri.to_string()).headers(head.headers);
        let mut answer = pin!(request.body(upload.observe(body)).send());
        let deadline = || {
            let (latest, buffered) = upload.latest_progress();
            latest + silence_max + buffered * factor
        };
        let response = loop {
            match timeout_at(deadline(), &mut answer).await {
                Ok(response) => break response.map_err(broken)?,
                Err(_) if Instant::now() >= deadline() => return Err(stalled()),
                Err(_) => {}
            }
        };
        let response = http::Response::from(response).map(|body| watched(body, silence_max));
        if !is_busy(response.status()) {
            return Ok(response);
        }
        let status = response.status();
        let body = response.into_body().bytes().await.unwrap_or_default();
        let answer = format!("the server answered {status} {}", String::from_utf8_lossy(&body));
        Err(HttpError::new(HttpErrorKind::Interrupted, io::Error::other(answer)))
    }
}

fn is_busy(status: StatusCode) -> bool {
    status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED
        || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status)
}

fn stalled() -> HttpError {
    HttpError::new(HttpErrorKind::Timeout, io::Error::other("the server has stopped answering"))
}

/// Only a failure that no later try can mend is of the kind `Unknown`.
fn broken(error: reqwest::Error) -> HttpError {
    let server = error.url().map(|url| url.origin().ascii_serialization());
    let causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let is_lasting = error.is_builder() || error.is_redirect() || cause.contains("certificate");
    let kind = if is_lasting { HttpErrorKind::Unknown } else { HttpErrorKind::Interrupted };
    let server = server.as_deref().unwrap_or("the server");
    HttpError::new(kind, io::Error::other(format!("no answer from {server}: {cause}")))
}

/// A body that fails once nothing of it has come for `silence_max`.
fn watched(body: Body, silence_max: Duration) -> HttpResponseBody {
    let frames = futures::stream::try_unfold(body, move |mut body| async move {
        let frame = timeout(silence_max, body.frame()).await.map_err(|_| stalled())?;
        Ok(frame.transpose().map_err(broken)?.map(|frame| (frame, body)))
    });
    HttpResponseBody::new(StreamBody::new(frames))
}

/// How much of a request's body has been taken for sending, and when the latest of it was.
struct Upload {
    began: Instant,
    sent: Mutex<(usize, Instant)>,
}

impl Upload {
    fn new() -> Upload {
        let began = Instant::now();
        Upload { began, sent: Mutex::new((0, began)) }
    }

    /// The same body, in steps that the HTTP client takes as it has space for them.
    fn observe(self: &Arc<Self>, body: HttpRequestBody) -> Body {
        if let Some(bytes) = body.as_bytes() {
            return bytes.clone().into();
        }
        let steps = body.into_data_stream().map_ok(|frame| {
            let steps = frame.chunks(STEP_BYTES).map(|step| frame.slice_ref(step));
            futures::stream::iter(Vec::from_iter(steps)).map(Ok::<Bytes, HttpError>)
        });
        let upload = self.clone();
        Body::wrap_stream(steps.try_flatten().inspect_ok(move |step| {
            let mut sent = upload.sent.lock().unwrap_or_else(PoisonError::into_inner);
            *sent = (sent.0 + step.len(), Instant::now());
        }))
    }

    /// When bytes last left, and how long those in buffers may take.
    fn latest_progress(&self) -> (Instant, Duration) {
        let (bytes, latest) = *self.sent.lock().unwrap_or_else(PoisonError::into_inner);
        let slowest =
            Duration::from_secs(bytes.min(SOCKET_BYTES_MAX) as u64) / BYTES_PER_SECOND_MIN;
        // Once most of it has arrived, the rest takes no longer than that did.
        (latest, if bytes > 3 * SOCKET_BYTES_MAX { latest - self.began } else { slowest })
    }
}
