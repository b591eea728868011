//! Kept results: the scratch of an instance that has ended before all was staged out.
//!
//! Each node's scratch is one [`share`] of them. It holds a [`description`] from its start, and its
//! daemon marks it once programs may write. A scratch that has both is removed only on evidence: a
//! complete stage-out or a discard, which take the mark away; its expiry; or a later job's need to
//! [`reclaim`] the space. Nothing has to happen at the end for it to stay, so it outlives kills and
//! reboots.

mod description;
pub(crate) mod devices;
pub(super) mod links;
pub(crate) mod reclaim;
mod search;
pub(crate) mod share;

pub(crate) use self::description::{Description, Output};
pub(crate) use self::search::Search;
pub(crate) use self::share::Share;
