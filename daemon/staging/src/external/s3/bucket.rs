//! A prefix of an S3 bucket, seen as a tree.
//!
//! Every ranged read names the ETag that it expects, so no two versions of an object are mixed.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use mayfly_server::api::Stat;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path as Key;
use object_store::{GetOptions, GetResult, ObjectStore, ObjectStoreExt, PutPayload, RetryConfig};

use super::credentials::Credentials;
use super::keys::Keys;
use super::listing::{Lister, Page};
use super::metadata::{metadata, stat_of};
use super::refusals::explain;
use super::retry::Retries;
use super::transport::{Connector, client};
use crate::external::errors::changed;
use crate::external::file::{EntryKind, Fetched};
use crate::external::threads::networked;
use crate::paths::join;

const PAGE_KEYS: usize = 1000;

#[derive(Clone)]
pub(crate) struct Bucket {
    store: AmazonS3,
    lister: Arc<Lister>,
    prefix: String,
    retries: Retries,
}

/// Reading.
impl Bucket {
    /// Sends no request, but blocks while it loads the system's certificates.
    pub(crate) fn open(
        bucket: &str,
        prefix: &str,
        credentials: &Credentials,
    ) -> anyhow::Result<Bucket> {
        let plain = credentials.endpoint().is_some_and(|url| url.starts_with("http://"));
        let http = client(credentials.settings(), plain)?;
        // It deletes one object at a time, and not every store can delete in bulk.
        let mut builder =
            AmazonS3Builder::new().with_disable_bulk_delete(true).with_allow_http(plain);
        for (setting, value) in credentials
            .settings()
            .iter()
            .filter_map(|(name, value)| Some((name.parse().ok()?, value)))
        {
            builder = builder.with_config(setting, value);
        }
        if let Some(endpoint) = credentials.endpoint() {
            builder = builder.with_endpoint(endpoint);
        }
        let keys = Keys::renewable(credentials);
        if let Some(keys) = keys.clone() {
            builder = builder.with_credentials(keys);
        }
        // Its own retries would repeat a signature that expires.
        let builder = builder.with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
        let builder = builder.with_bucket_name(bucket);
        let store = builder.clone().with_http_connector(Connector(http.clone())).build()?;
        let lister = Arc::new(Lister::new(bucket, &builder, store.credentials(), http)?);
        Ok(Bucket { store, lister, prefix: prefix.into(), retries: Retries::new(keys) })
    }

    /// The same prefix, for requests that wait only seconds for a server that is down.
    pub(crate) fn briefly(&self) -> Bucket {
        Bucket { retries: self.retries.brief(), ..self.clone() }
    }

    /// The whole bucket.
    pub(crate) fn whole(&self) -> Bucket {
        Bucket { prefix: String::new(), ..self.clone() }
    }

    pub(crate) fn cancel(&self) {
        self.retries.cancel();
    }

    pub(crate) fn outage_reason(&self) -> Option<String> {
        self.retries.outage_reason()
    }

    /// Makes a request about `path`, as often as it takes.
    async fn request<T: Send + 'static, F: Future<Output = io::Result<T>> + Send + 'static>(
        &self,
        path: &[u8],
        attempt: impl Fn(AmazonS3, Key) -> F + Send + 'static,
    ) -> io::Result<T> {
        let (store, key, retries) = (self.store.clone(), self.key(path)?, self.retries.clone());
        networked(retries.run(move || attempt(store.clone(), key.clone()))).await
    }

    /// What is at `path`. If it is both an object and a prefix, the prefix wins.
    pub(crate) async fn stat(&self, path: &[u8]) -> io::Result<Option<Stat>> {
        let directory = Stat { mode: libc::S_IFDIR | 0o755, links: 1, ..Stat::default() };
        if self.key(path)?.is_root() {
            return self.is_prefix(path).await.map(|_| Some(directory));
        }
        match futures::join!(self.is_prefix(path), self.head(path)) {
            (Ok(true), _) => Ok(Some(directory)),
            // A policy may allow reading an object but not listing.
            (_, Ok(Some(object))) => Ok(Some(object)),
            (listed, object) => listed.and(object),
        }
    }

    async fn is_prefix(&self, path: &[u8]) -> io::Result<bool> {
        let mut token = None;
        loop {
            let page = self.page(path, token, 1).await?;
            if page.exists || page.next.is_none() {
                return Ok(page.exists);
            }
            token = page.next;
        }
    }

    pub(crate) async fn head(&self, path: &[u8]) -> io::Result<Option<Stat>> {
        match self.request(path, head).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// A page of names. An object that has the name of a prefix is unusable.
    pub(crate) async fn list(&self, path: &[u8], token: Option<String>) -> io::Result<Page> {
        let mut page = self.page(path, token, PAGE_KEYS).await?;
        let prefixes =
            page.names.iter().filter(|listed| matches!(listed.kind, EntryKind::Directory));
        let prefixes: HashSet<_> = prefixes.map(|listed| listed.name.clone()).collect();
        // Keys come in order, so only the start of this page's last name can return as a prefix.
        let last =
            page.next.as_ref().and(page.names.iter().map(|listed| listed.name.clone()).max());
        for listed in
            page.names.iter_mut().filter(|listed| matches!(listed.kind, EntryKind::File(_)))
        {
            let may_return = last.as_ref().is_some_and(|last| last.starts_with(&listed.name));
            if prefixes.contains(&listed.name)
                || (may_return && self.is_prefix(&join(path, &listed.name)).await?)
            {
                listed.kind =
                    EntryKind::Unusable("its name is both a file and a prefix; the prefix is kept");
            }
        }
        Ok(page)
    }

    async fn page(&self, path: &[u8], token: Option<String>, keys: usize) -> io::Result<Page> {
        let lister = self.lister.clone();
        self.request(path, move |_, key| {
            let prefix = if key.is_root() { String::new() } else { format!("{key}/") };
            let (lister, token) = (lister.clone(), token.clone());
            async move { lister.page(&prefix, token.as_deref(), keys).await }
        })
        .await
    }

    /// An object's attributes, and its bytes if there are at most `bytes_max`.
    pub(crate) async fn fetch(
        &self,
        path: &[u8],
        listed: Option<&Stat>,
        bytes_max: u64,
    ) -> io::Result<Fetched> {
        if listed.is_some_and(|listed| listed.size > bytes_max) {
            return Ok(Fetched { stat: self.request(path, head).await?, content: None });
        }
        self.request(path, move |store, key| async move {
            let object = store.get(&key).await.map_err(explain)?;
            let stat = stat_of(&object);
            if stat.size > bytes_max {
                return Ok(Fetched { stat, content: None });
            }
            let bytes = whole_body(object, stat.size).await?;
            Ok(Fetched { stat, content: Some(vec![(0, bytes)]) })
        })
        .await
    }

    /// The bytes of `range`, provided that the object is still the one that `stat` describes.
    pub(crate) async fn read(
        &self,
        path: &[u8],
        stat: &Stat,
        range: Range<u64>,
    ) -> io::Result<Bytes> {
        let (size, length) = (stat.size, range.end - range.start);
        let options = GetOptions {
            if_match: stat.tag.clone(),
            range: Some(range.into()),
            ..GetOptions::default()
        };
        self.request(path, move |store, key| {
            let options = options.clone();
            async move {
                let bare = |tag: &Option<String>| tag.as_ref().map(|tag| tag.replace('"', ""));
                let expected = (size, bare(&options.if_match));
                let object = store.get_opts(&key, options).await.map_err(explain)?;
                // Not every server honours If-Match.
                if (object.meta.size, bare(&object.meta.e_tag)) != expected {
                    return Err(changed());
                }
                whole_body(object, length).await
            }
        })
        .await
    }

    fn key(&self, path: &[u8]) -> io::Result<Key> {
        let key = String::from_utf8(join(self.prefix.as_bytes(), path)).ok();
        key.and_then(|key| Key::parse(key).ok()).ok_or_else(|| {
            let reason = "an S3 key cannot hold control characters or bytes that are not UTF-8";
            io::Error::new(io::ErrorKind::InvalidFilename, reason)
        })
    }
}

/// Writing. The server checks each request's body against its signed SHA-256.
impl Bucket {
    pub(crate) async fn put(
        &self,
        path: &[u8],
        body: Vec<Bytes>,
        mode: u32,
        mtime_ns: i64,
    ) -> io::Result<()> {
        let body = PutPayload::from_iter(body);
        self.request(path, move |store, key| {
            let (body, options) = (body.clone(), metadata(mode, mtime_ns).into());
            async move { store.put_opts(&key, body, options).await.map(drop).map_err(explain) }
        })
        .await
    }

    /// Has the server copy an object of up to 5 GiB, with its metadata.
    pub(crate) async fn copy(&self, from: &[u8], to: &[u8]) -> io::Result<()> {
        let from = self.key(from)?;
        self.request(to, move |store, key| {
            let from = from.clone();
            async move { store.copy(&from, &key).await.map_err(explain) }
        })
        .await
    }

    /// Starts a multipart upload, and returns its id.
    pub(crate) async fn begin(&self, path: &[u8], mode: u32, mtime_ns: i64) -> io::Result<String> {
        self.request(path, move |store, key| async move {
            store
                .create_multipart_opts(&key, metadata(mode, mtime_ns).into())
                .await
                .map_err(explain)
        })
        .await
    }

    /// Uploads the part with this index, from 0, and returns its ETag.
    pub(crate) async fn put_part(
        &self,
        path: &[u8],
        upload: &str,
        index: usize,
        body: Vec<Bytes>,
    ) -> io::Result<String> {
        let (upload, body) = (upload.to_owned(), PutPayload::from_iter(body));
        let part = self.request(path, move |store, key| {
            let (upload, body) = (upload.clone(), body.clone());
            async move { store.put_part(&key, &upload, index, body).await.map_err(explain) }
        });
        Ok(part.await?.content_id)
    }

    pub(crate) async fn complete(
        &self,
        path: &[u8],
        upload: &str,
        etags: Vec<String>,
    ) -> io::Result<()> {
        let upload = upload.to_owned();
        let parts: Vec<_> = etags.into_iter().map(|content_id| PartId { content_id }).collect();
        let completed = self.request(path, move |store, key| {
            let (upload, parts) = (upload.clone(), parts.clone());
            async move { store.complete_multipart(&key, &upload, parts).await.map_err(explain) }
        });
        completed.await.map(drop)
    }

    /// Works after the transfer has been cancelled, and does not wait out an outage.
    pub(crate) async fn abort(&self, path: &[u8], upload: &str) -> io::Result<()> {
        let upload = upload.to_owned();
        let attempt = move |store: AmazonS3, key| {
            let upload = upload.clone();
            async move { store.abort_multipart(&key, &upload).await.map_err(explain) }
        };
        self.briefly().request(path, attempt).await
    }

    pub(crate) async fn remove(&self, path: &[u8]) -> io::Result<()> {
        let attempt =
            |store: AmazonS3, key| async move { store.delete(&key).await.map_err(explain) };
        match self.request(path, attempt).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// Starts an upload and abandons it, which needs the right to write and stores nothing.
    pub(crate) async fn check_writable(&self) -> io::Result<()> {
        // Some servers make a bucket on the first write, which would hide a misspelt name.
        if let Err(error) = self.is_prefix(b"").await
            && error.kind() != io::ErrorKind::PermissionDenied
        {
            return Err(error);
        }
        let path = b".mayfly-probe";
        let upload = self.begin(path, libc::S_IFREG, 0).await?;
        // A policy that allows uploads need not allow this.
        let _ = self.abort(path, &upload).await;
        Ok(())
    }
}

async fn head(store: AmazonS3, key: Key) -> io::Result<Stat> {
    let options = GetOptions { head: true, ..GetOptions::default() };
    match store.get_opts(&key, options).await.map_err(explain) {
        Ok(object) => Ok(stat_of(&object)),
        // The answer has no body, so only a GET tells expired keys from a policy.
        Err(error)
            if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::Other) =>
        {
            store.get(&key).await.map(|object| stat_of(&object)).map_err(explain)
        }
        Err(error) => Err(error),
    }
}

async fn whole_body(object: GetResult, length: u64) -> io::Result<Bytes> {
    let bytes = object.bytes().await.map_err(explain)?;
    if bytes.len() as u64 != length {
        let reason = format!("the server sent {} of {length} bytes", bytes.len());
        return Err(io::Error::new(io::ErrorKind::ConnectionAborted, reason));
    }
    Ok(bytes)
}
