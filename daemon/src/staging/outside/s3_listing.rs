//! Listings of S3, with keys exactly as the server sent them.
//!
//! object_store fails a whole page over one key that is no path, and drops the slash that marks a
//! folder. So it signs and sends the request, and the answer is taken from under it here.

use std::io;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService,
};
use serde::Deserialize;

use super::s3_transport::Connector;
use super::{Found, Listed, Stat};
use crate::staging::location::is_key_segment;

/// As an extension of a request, receives the body of its answer.
#[derive(Clone, Default)]
pub(super) struct Capture(Arc<OnceLock<Bytes>>);

#[derive(Debug)]
pub(super) struct CapturingConnector;

impl HttpConnector for CapturingConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(CapturingClient(Connector.connect(options)?)))
    }
}

#[derive(Debug)]
struct CapturingClient(HttpClient);

#[async_trait::async_trait]
impl HttpService for CapturingClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let capture = request.extensions().get::<Capture>().cloned();
        let response = self.0.execute(request).await?;
        let Some(capture) = capture.filter(|_| response.status().is_success()) else {
            return Ok(response);
        };
        let (head, body) = response.into_parts();
        let body = body.bytes().await?;
        capture.0.get_or_init(|| body);
        Ok(HttpResponse::from_parts(head, Bytes::from_static(b"<ListBucketResult/>").into()))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    /// Required, so that a page from something that is not S3 cannot pass for an empty listing.
    is_truncated: bool,
    #[serde(default)]
    contents: Vec<Object>,
    #[serde(default)]
    common_prefixes: Vec<Prefix>,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Object {
    key: String,
    size: u64,
    last_modified: DateTime<Utc>,
    e_tag: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Prefix {
    prefix: String,
}

/// One page of the names directly below a prefix.
pub(crate) struct Page {
    pub names: Vec<Listed>,
    /// There is a key with this prefix, if only the folder's own marker.
    pub exists: bool,
    pub next: Option<String>,
}

impl Capture {
    pub(super) fn page(&self, prefix: &str) -> io::Result<Page> {
        parse(self.0.get().map_or(&[], |body| body), prefix)
    }
}

fn parse(body: &[u8], prefix: &str) -> io::Result<Page> {
    let answer: Answer = quick_xml::de::from_reader(body)
        .map_err(|error| io::Error::other(format!("the answer is no S3 listing: {error}")))?;
    let next = answer.next_continuation_token.filter(|_| answer.is_truncated);
    if answer.is_truncated && next.is_none() {
        return Err(io::Error::other("the server cut a listing short and gave no way to go on"));
    }
    let exists = !answer.contents.is_empty() || !answer.common_prefixes.is_empty();
    let objects =
        answer.contents.into_iter().filter(|object| object.key != prefix || object.size > 0);
    let objects = objects.map(|object| {
        let stat = object_stat(object.size, object.last_modified, object.e_tag);
        classify(object.key.strip_prefix(prefix), &object.key, Found::Leaf(Some(stat)))
    });
    let folders = answer.common_prefixes.iter().map(|folder| {
        let name = folder.prefix.strip_prefix(prefix).and_then(|name| name.strip_suffix('/'));
        classify(name, &folder.prefix, Found::Directory)
    });
    Ok(Page { names: objects.chain(folders).collect(), exists, next })
}

pub(super) fn object_stat(size: u64, modified: DateTime<Utc>, tag: Option<String>) -> Stat {
    // Listings have milliseconds and headers do not; both must give the same time.
    let mtime_ns = modified.timestamp().saturating_mul(1_000_000_000);
    let mode = libc::S_IFREG | 0o644;
    Stat { mode, links: 1, size, allocated: size, mtime_ns, ctime_ns: mtime_ns, inode: 0, tag }
}

fn classify(name: Option<&str>, key: &str, found: Found) -> Listed {
    let found = match name {
        None => Found::Unusable("the server listed a key from outside the prefix"),
        Some("") => {
            Found::Unusable("a key here has an empty name: \"//\", or data under a final \"/\"")
        }
        Some(name) if name.len() > mayfly_protocol::limits::NAME_BYTES_MAX => {
            Found::Unusable("this part of a key is longer than a name can be")
        }
        Some(name) if !is_key_segment(name) => {
            Found::Unusable("this part of a key cannot be a name")
        }
        Some(_) => found,
    };
    let mode = if matches!(found, Found::Directory) { libc::S_IFDIR } else { libc::S_IFREG };
    Listed { name: name.unwrap_or(key).into(), mode, found }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_are_no_paths_are_singled_out() {
        let object = |key: &str, size: u32| {
            format!(
                "<Contents><Key>{key}</Key><Size>{size}</Size>\
                 <LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
            )
        };
        let folder = |key: &str| format!("<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>");
        let body = [
            "<ListBucketResult><IsTruncated>false</IsTruncated>".into(),
            object("p/", 0),
            object("p/ a&amp;b ", 1),
            object("p/..", 1),
            object("elsewhere", 1),
            folder("p/../"),
            folder("p//"),
            folder("p/sub/"),
            "</ListBucketResult>".into(),
        ];
        let names = parse(body.concat().as_bytes(), "p/").unwrap().names;
        let (unusable, usable): (Vec<_>, Vec<_>) =
            names.iter().partition(|listed| matches!(listed.found, Found::Unusable(_)));
        let usable: Vec<_> = usable.iter().map(|listed| listed.name.as_slice()).collect();
        assert_eq!(usable, [b" a&b ".as_slice(), b"sub"]);
        assert_eq!(unusable.len(), 4);
    }

    #[test]
    fn a_web_page_is_not_an_empty_listing() {
        assert!(parse(b"<html><body>Sign in</body></html>", "").is_err());
    }
}
