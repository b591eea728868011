//! The keeper's HTTP server for `--metrics`.
//!
//! No daemon speaks HTTP, so one that is down can be reported as such.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::metrics;
use crate::instance::Instance;

const CONNECTIONS_MAX: usize = 64;
/// How many scrapes ask the daemons at once.
const SCRAPES_MAX: usize = 4;
const REQUEST_BYTES_MAX: usize = 8 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);
/// After a failed `accept`, as when the process has no descriptor left.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| format!("cannot use --metrics {address}"))
}

/// Answers scrapes for as long as this process lives.
pub(crate) fn serve(listener: TcpListener, instance: Instance) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(SCRAPES_MAX).build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    std::thread::Builder::new().spawn(move || runtime.block_on(accept(listener, instance)))?;
    Ok(())
}

async fn accept(listener: tokio::net::TcpListener, instance: Instance) {
    let slots = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY_PAUSE).await;
            continue;
        };
        let served = timeout(CONNECTION_TIMEOUT, serve_connection(stream, instance.clone()));
        tokio::spawn(async move { drop((served.await, slot)) });
    }
}

async fn serve_connection(stream: TcpStream, instance: Instance) -> hyper::Result<()> {
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(REQUEST_BYTES_MAX)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service_fn(|it| answer(it, instance.clone())))
        .await
}

async fn answer(request: Request<Incoming>, instance: Instance) -> Result<Response<String>> {
    let (status, kind, body) = match (request.method(), request.uri().path()) {
        (&Method::GET, "/metrics") => {
            let body = tokio::task::spawn_blocking(move || metrics::scrape(&instance)).await??;
            (StatusCode::OK, OPEN_METRICS, body)
        }
        _ => (StatusCode::NOT_FOUND, "text/plain", "There is only GET /metrics.\n".to_owned()),
    };
    Ok(Response::builder().status(status).header(CONTENT_TYPE, kind).body(body)?)
}
