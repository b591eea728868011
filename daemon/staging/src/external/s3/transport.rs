//! The HTTP client under object_store: it gives a request up when it stands still, never for its
//! length, and turns a server's "not now" into a failure of the transport.
//!
//! reqwest's own timeouts count from the start of a request, however well an upload is going.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use mayfly_base::Result;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpResponseBody, HttpService,
};
use reqwest::{Body, Certificate, Client, ClientBuilder, NoProxy, Proxy, StatusCode};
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

/// The setting that holds the only certificates to trust, in PEM form.
pub(super) const CERTIFICATES: &str = "aws_certificates";

/// Gives object_store a client that exists.
#[derive(Debug)]
pub(super) struct Connector(pub(super) HttpClient);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}

/// Blocks while it loads the system's certificates, which an endpoint without TLS does not need.
pub(super) fn client(
    settings: &BTreeMap<String, String>,
    is_plain: bool,
) -> reqwest::Result<HttpClient> {
    let builder = builder(settings)?;
    Ok(HttpClient::new(Transport(
        if is_plain { builder.tls_certs_only([]) } else { builder }.build()?,
    )))
}

pub(super) fn builder(settings: &BTreeMap<String, String>) -> reqwest::Result<ClientBuilder> {
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "the successor, aws-lc, takes minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let get = |name: &str| settings.get(&format!("aws_{name}"));
    let mut builder = Client::builder()
        .user_agent(concat!("mayfly/", env!("CARGO_PKG_VERSION")))
        .http1_only()
        .danger_accept_invalid_certs(
            get("allow_invalid_certificates").is_some_and(|it| it == "true"),
        )
        .connect_timeout(CONNECT_TIMEOUT)
        // The kernel would take a receiver that is only slow for one that has stopped.
        .tcp_user_timeout(None);
    // With none of these, the daemon's own variables count.
    let proxies = [
        get("proxy_url").map(Proxy::all),
        get("https_proxy").map(Proxy::https),
        get("http_proxy").map(Proxy::http),
        get("all_proxy").map(Proxy::all),
    ];
    for proxy in proxies.into_iter().flatten() {
        let excluded =
            get("proxy_excludes").or(get("no_proxy")).and_then(|hosts| NoProxy::from_string(hosts));
        builder = builder.proxy(proxy?.no_proxy(excluded));
    }
    if let Some(pem) = settings.get(CERTIFICATES) {
        builder = builder.tls_certs_only(Certificate::from_pem_bundle(pem.as_bytes())?);
    }
    if let Some(pem) = get("proxy_ca_certificate") {
        builder = builder.tls_certs_merge([Certificate::from_pem(pem.as_bytes())?]);
    }
    Ok(builder)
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
        if response.status().is_redirection()
            && let Some(region) = response.headers().get("x-amz-bucket-region")
        {
            let advice = format!("the bucket is in another region; set AWS_REGION to {region:?}");
            return Err(HttpError::new(HttpErrorKind::Unknown, io::Error::other(advice)));
        }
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
    let reason = match cause.contains("certificate") {
        true => format!(
            "the certificate of {server} is not trusted ({cause}); AWS_CA_BUNDLE names those to trust"
        ),
        false => format!("no answer from {server}: {cause}"),
    };
    HttpError::new(kind, io::Error::other(reason))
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
