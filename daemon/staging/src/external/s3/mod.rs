//! The S3 client: object_store, with credentials, retries and listings of its own.

mod bucket;
mod credentials;
mod keys;
mod listing;
mod metadata;
mod profile;
mod provider;
mod refusals;
mod retry;
mod transport;

pub(crate) use self::bucket::Bucket;
pub(crate) use self::credentials::Credentials;
pub(crate) use self::metadata::part_bytes;
pub use self::provider::print_keys;
