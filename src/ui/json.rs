//! The JSON documents that users read. Their field names are a promise.

use serde::Serialize;

/// Raise it before a field of any document changes its name or meaning.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct Document<Fields> {
    version: u32,
    #[serde(flatten)]
    fields: Fields,
}

/// The text of a document: its version, and then these fields.
pub(crate) fn document(fields: impl Serialize) -> serde_json::Result<String> {
    Ok(serde_json::to_string_pretty(&Document { version: VERSION, fields })? + "\n")
}
