//! A SOURCE or DEST as the user names it, and the options that go with it.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::paths::components;
use crate::report::printable;

const KEY_BYTES_MAX: usize = 1024;

/// A place outside the file system.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    /// An absolute path.
    Path(OsString),
    /// An object or a prefix. `key` has no slash at either end, and is empty for a whole bucket.
    S3 { bucket: String, key: String },
}

impl Location {
    /// Reads a path, which may be relative to `working_directory`, or an `s3://` URL.
    pub fn parse(text: &OsStr, working_directory: &Path) -> anyhow::Result<Location> {
        ensure!(!text.is_empty(), "an empty string is neither a path nor an s3:// URL");
        let bytes = text.as_bytes();
        let scheme_length = bytes.iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
        let (scheme, rest) = bytes.split_at(scheme_length);
        let Some(rest) = rest.strip_prefix(b"://") else {
            ensure!(
                !Location::resembles_s3(text),
                "{}: write s3://bucket/prefix, with two slashes; for a folder of that name, start \
                 the path with ./",
                text.display()
            );
            let path: PathBuf = working_directory.join(text).components().collect();
            return Ok(Location::Path(path.into()));
        };
        let text = text.display();
        if !scheme.eq_ignore_ascii_case(b"s3") {
            bail!("{text}: only paths and s3://bucket/prefix are supported");
        }
        let rest = str::from_utf8(rest).with_context(|| format!("{text}: S3 keys are UTF-8"))?;
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let legal = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        ensure!(
            bucket.starts_with(|first: char| first.is_ascii_alphanumeric())
                && bucket.chars().all(legal),
            "{text}: \"{bucket}\" is not a bucket name; write s3://bucket/prefix"
        );
        let key = key.trim_end_matches('/');
        ensure!(
            key.is_empty() || key.split('/').all(is_key_segment),
            "{text}: a prefix cannot hold \".\", \"..\", \"//\" or control characters"
        );
        ensure!(key.len() <= KEY_BYTES_MAX, "{text}: a key has at most {KEY_BYTES_MAX} bytes");
        Ok(Location::S3 { bucket: bucket.into(), key: key.into() })
    }

    /// Whether `text` is an `s3://` URL, or one that has been mistyped or taken for a path.
    pub fn resembles_s3(text: &OsStr) -> bool {
        let text = text.as_bytes().trim_ascii_start().to_ascii_lowercase();
        [&b"s3:"[..], b"s3//", b"s3;/"].iter().any(|start| text.starts_with(start))
            || !text.starts_with(b"./") && components(&text).any(|name| name == b"s3:")
    }

    /// The way from `top` to this location, if it lies there. Links are not followed.
    pub(crate) fn below(&self, top: &Location) -> Option<Vec<u8>> {
        let (path, top) = match (self, top) {
            (Location::Path(path), Location::Path(top)) => (Path::new(path), Path::new(top)),
            (Location::S3 { bucket, key }, Location::S3 { bucket: top_bucket, key: top })
                if bucket == top_bucket =>
            {
                (Path::new(key), Path::new(top))
            }
            _ => return None,
        };
        Some(path.strip_prefix(top).ok()?.as_os_str().as_bytes().into())
    }

    /// The path, unless this is in S3.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Location::Path(path) => Some(Path::new(path)),
            Location::S3 { .. } => None,
        }
    }
}

/// Whether `name` can be both a file's name and what lies between two slashes of a key.
pub(crate) fn is_key_segment(name: &str) -> bool {
    !["", ".", ".."].contains(&name) && !name.contains(|c: char| c == '/' || c.is_ascii_control())
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Location::Path(path) => printable(path.as_os_str().as_encoded_bytes()).fmt(f),
            Location::S3 { bucket, key } if key.is_empty() => write!(f, "s3://{bucket}"),
            Location::S3 { bucket, key } => write!(f, "s3://{bucket}/{key}"),
        }
    }
}

/// How to stage. Paths are absolute. This may hold S3 keys, so `Debug` shows none of it.
#[derive(Serialize, Deserialize, Clone, Default, PartialEq, Eq)]
pub struct Options {
    /// The user's variables, from [`Options::capture_environment`]. No `AWS_*` variable of the
    /// daemon's own is ever consulted.
    pub environment: Vec<(String, String)>,
    /// A file in the form of `~/.aws/credentials`. It overrides the variables.
    pub credentials_file: Option<OsString>,
    /// With no keys, ask the cloud's metadata service for the machine's own.
    pub instance_credentials: bool,
    /// Where a stage-out writes sizes and SHA-256 digests.
    pub manifest: Option<OsString>,
    /// A drain removes from its destination what the job deletes.
    pub drain_deletes: bool,
    /// How long a copy out waits for a destination that is down or full, if not the usual time.
    pub timeout: Option<Duration>,
}

impl Options {
    /// The variables of this process that bear on S3.
    pub fn capture_environment() -> Vec<(String, String)> {
        std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(name, _)| {
                name.starts_with("AWS_")
                    || ["HOME", "PATH"].contains(&&name[..])
                    || Options::is_proxy_variable(name)
            })
            .map(|(name, value)| {
                // The daemons have another working directory.
                let is_path = name.ends_with("_FILE") || name == "AWS_CA_BUNDLE";
                let whole = std::path::absolute(&value).ok().filter(|_| is_path);
                (
                    name,
                    whole
                        .and_then(|path| path.into_os_string().into_string().ok())
                        .unwrap_or(value),
                )
            })
            .collect()
    }

    pub fn is_proxy_variable(name: &str) -> bool {
        ["http_proxy", "https_proxy", "all_proxy", "no_proxy"]
            .iter()
            .any(|it| it.eq_ignore_ascii_case(name))
    }

    /// Takes the keys in `newer` variables in place of those in its own, if both have some and
    /// they are for the same server. That is how `mayfly down` gets by keys that have expired.
    pub fn renew_keys(&mut self, newer: Vec<(String, String)>) {
        let is_key = |(name, _): &(String, String)| {
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].contains(&&name[..])
        };
        let has_keys = |variables: &[(String, String)]| {
            variables.iter().any(|(name, id)| name == "AWS_ACCESS_KEY_ID" && !id.is_empty())
        };
        let server = |variables: &[(String, String)]| -> BTreeSet<_> {
            variables.iter().filter(|(name, _)| name.starts_with("AWS_ENDPOINT")).cloned().collect()
        };
        let own = &mut self.environment;
        if has_keys(own) && has_keys(&newer) && server(own) == server(&newer) {
            own.retain(|variable| !is_key(variable));
            own.extend(newer.into_iter().filter(is_key));
        }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> anyhow::Result<String> {
        Location::parse(text.as_ref(), Path::new("/home/ada")).map(|location| location.to_string())
    }

    #[test]
    fn trailing_slashes_change_nothing() {
        assert_eq!(parse("./data//").unwrap(), "/home/ada/data");
        assert_eq!(parse("/lustre/run:7/").unwrap(), "/lustre/run:7");
        assert_eq!(parse("s3://bucket/a/b/").unwrap(), "s3://bucket/a/b");
        assert_eq!(parse("s3://bucket/").unwrap(), "s3://bucket");
    }

    #[test]
    fn a_mistyped_url_is_no_path() {
        for text in ["s3:/b/k", "S3:b", "s3//b", "s3;//b", " s3://b", "/home/ada/s3:/b"] {
            assert!(parse(text).unwrap_err().to_string().contains("two slashes"), "{text}");
        }
        assert_eq!(parse("./s3:/b").unwrap(), "/home/ada/s3:/b");
        assert_eq!(parse("s3/b").unwrap(), "/home/ada/s3/b");
    }

    #[test]
    fn what_is_no_location_is_refused() {
        for text in ["", "gs://bucket", "s3://", "s3:///a", "s3://../a", "s3://b/../c", "s3://b//c"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
