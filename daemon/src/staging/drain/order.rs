//! What a drain is to do.

use rkyv::{Archive, Deserialize, Serialize};

use crate::staging::outside::Place;

/// Starts a drain. It is also what is saved of one.
#[derive(Archive, Serialize, Deserialize, Clone)]
pub(crate) struct StartDrain {
    pub path: Vec<u8>,
    pub place: Place,
    /// The destination, for people.
    pub label: String,
    pub deletes: bool,
}
