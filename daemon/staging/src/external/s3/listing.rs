//! Listings of S3, with keys exactly as the server sent them.
//!
//! object_store's own listing fails a whole page over one key that is no path, and drops the slash
//! that marks a directory. So `ListObjectsV2` is sent and parsed here, with object_store's signer.

use std::io;

use chrono::{DateTime, Utc};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{HttpClient, HttpRequestBody};
use reqwest::Url;
use serde::Deserialize;

use super::metadata::object_stat;
use super::refusals::{explain, explain_status, explain_transport};
use crate::external::file::{DirEntry, EntryKind};
use crate::location::is_key_segment;

/// Sends the listing requests for one bucket.
pub(super) struct Lister {
    client: HttpClient,
    bucket_url: Url,
    region: String,
    /// `None` for a public bucket.
    keys: Option<AwsCredentialProvider>,
    requester_pays: bool,
}

impl Lister {
    /// Addresses the bucket as the store that is built from `settings` does.
    pub(crate) fn new(
        bucket: &str,
        settings: &AmazonS3Builder,
        keys: &AwsCredentialProvider,
        client: HttpClient,
    ) -> anyhow::Result<Lister> {
        use AmazonS3ConfigKey::*;
        let get = |key| settings.get_config_value(&key);
        let is_set = |key| {
            let value = get(key).unwrap_or_default().to_ascii_lowercase();
            ["1", "true", "on", "yes", "y", "requester"].contains(&&value[..])
        };
        let region = get(Region).unwrap_or("us-east-1".into());
        let url = match (get(S3Endpoint).or(get(Endpoint)), is_set(VirtualHostedStyleRequest)) {
            (Some(endpoint), true) => endpoint,
            (Some(endpoint), false) => format!("{}/{bucket}", endpoint.trim_end_matches('/')),
            (None, true) => format!("https://{bucket}.s3.{region}.amazonaws.com"),
            (None, false) => format!("https://s3.{region}.amazonaws.com/{bucket}"),
        };
        let keys = (!is_set(SkipSignature)).then(|| keys.clone());
        let requester_pays = is_set(RequestPayer);
        Ok(Lister { client, bucket_url: url.parse()?, region, keys, requester_pays })
    }

    /// Up to `keys_max` names directly below `prefix`, which is empty or ends in a slash.
    pub(crate) async fn page(
        &self,
        prefix: &str,
        token: Option<&str>,
        keys_max: usize,
    ) -> io::Result<Page> {
        let mut url = self.bucket_url.clone();
        url.query_pairs_mut()
            .extend_pairs(token.map(|token| ("continuation-token", token)))
            .extend_pairs([("delimiter", "/"), ("list-type", "2"), ("prefix", prefix)])
            .append_pair("max-keys", &keys_max.to_string());
        let request = http::Request::get(url.as_str()).body(HttpRequestBody::empty());
        let mut request = request.map_err(io::Error::other)?;
        if let Some(keys) = &self.keys {
            let keys = keys.get_credential().await.map_err(explain)?;
            AwsAuthorizer::new(&keys, "s3", &self.region)
                .with_request_payer(self.requester_pays)
                .try_authorize(&mut request, None)
                .map_err(explain)?;
        }
        let response = self.client.execute(request).await.map_err(|it| explain_transport(&it))?;
        let status = response.status();
        let body = response.into_body().bytes().await.map_err(|it| explain_transport(&it))?;
        if status.is_success() { parse(&body, prefix) } else { Err(explain_status(status, &body)) }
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
    pub names: Vec<DirEntry>,
    /// There is a key with this prefix, if only the directory's own marker.
    pub exists: bool,
    pub next: Option<String>,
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
        classify(object.key.strip_prefix(prefix), &object.key, EntryKind::File(Some(stat)))
    });
    let dirs = answer.common_prefixes.iter().map(|dir| {
        let name = dir.prefix.strip_prefix(prefix).and_then(|name| name.strip_suffix('/'));
        classify(name, &dir.prefix, EntryKind::Directory)
    });
    Ok(Page { names: objects.chain(dirs).collect(), exists, next })
}

fn classify(name: Option<&str>, key: &str, kind: EntryKind) -> DirEntry {
    let kind = match name {
        None => EntryKind::Unusable("the server listed a key from outside the prefix"),
        Some("") => {
            EntryKind::Unusable("a key here has an empty name: \"//\", or data under a final \"/\"")
        }
        Some(name) if name.len() > mayfly_protocol::limits::NAME_BYTES_MAX => {
            EntryKind::Unusable("this part of a key is longer than a name can be")
        }
        Some(name) if !is_key_segment(name) => {
            EntryKind::Unusable("this part of a key cannot be a name")
        }
        Some(_) => kind,
    };
    let mode = if matches!(kind, EntryKind::Directory) { libc::S_IFDIR } else { libc::S_IFREG };
    DirEntry { name: name.unwrap_or(key).into(), mode, kind }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use object_store::StaticCredentialProvider;
    use object_store::aws::AwsCredential;

    use super::super::transport::client;
    use super::*;

    #[test]
    fn keys_that_are_no_paths_are_singled_out() {
        let object = |key: &str, size: u32| {
            format!(
                "<Contents><Key>{key}</Key><Size>{size}</Size>\
                 <LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
            )
        };
        let dir = |key: &str| format!("<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>");
        let body = [
            "<ListBucketResult><IsTruncated>false</IsTruncated>".into(),
            object("p/", 0),
            object("p/ a&amp;b ", 1),
            object("p/..", 1),
            object("elsewhere", 1),
            dir("p/../"),
            dir("p//"),
            dir("p/sub/"),
            "</ListBucketResult>".into(),
        ];
        let names = parse(body.concat().as_bytes(), "p/").unwrap().names;
        let (unusable, usable): (Vec<_>, Vec<_>) =
            names.iter().partition(|listed| matches!(listed.kind, EntryKind::Unusable(_)));
        let usable: Vec<_> = usable.iter().map(|listed| listed.name.as_slice()).collect();
        assert_eq!(usable, [b" a&b ".as_slice(), b"sub"]);
        assert_eq!(unusable.len(), 4);
    }

    #[test]
    fn the_bucket_is_addressed_as_the_settings_say() {
        let keys = AwsCredential { key_id: "id".into(), secret_key: "key".into(), token: None };
        let keys: AwsCredentialProvider = Arc::new(StaticCredentialProvider::new(keys));
        let lister = |settings: AmazonS3Builder| {
            let client = client(&Default::default(), true).unwrap();
            Lister::new("b", &settings, &keys, client).unwrap()
        };
        let url = |settings| lister(settings).bucket_url.to_string();
        let new = || AmazonS3Builder::new().with_region("mars");
        let hosted = || new().with_virtual_hosted_style_request(true);
        assert_eq!(url(new()), "https://s3.mars.amazonaws.com/b");
        assert_eq!(url(hosted()), "https://b.s3.mars.amazonaws.com/");
        assert_eq!(url(new().with_endpoint("http://minio:9000/")), "http://minio:9000/b");
        assert_eq!(url(hosted().with_endpoint("http://b.minio")), "http://b.minio/");
        assert!(lister(new()).keys.is_some());
        assert!(lister(new().with_skip_signature(true)).keys.is_none());
    }

    #[test]
    fn a_web_page_is_not_an_empty_listing() {
        assert!(parse(b"<html><body>Sign in</body></html>", "").is_err());
    }
}
