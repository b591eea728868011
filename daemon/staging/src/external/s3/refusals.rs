//! Turns what S3 and its transport report into errors whose kind says whether to try again.

use object_store::client::{HttpError, HttpErrorKind};
use reqwest::StatusCode;
use std::error::Error;
use std::io::ErrorKind;
use std::{fmt, io};

use crate::external::errors::changed;

/// Codes that come with a status other than 5xx, and still mean "try again".
const TRANSIENT_CODES: [&str; 8] = [
    "InternalError",
    "SlowDown",
    "RequestTimeout",
    "RequestTimeTooSkewed",
    "OperationAborted",
    "IncompleteBody",
    "QuotaExceeded",
    "XMinioAdminBucketQuotaExceeded",
];

const KEY_CODES: [&str; 6] = [
    "ExpiredToken",
    "TokenRefreshRequired",
    "InvalidToken",
    "InvalidTokenId",
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
];

/// The server does not know the keys, as opposed to not allowing them something.
#[derive(Debug)]
pub(super) struct KeysRefused(String);

impl fmt::Display for KeysRefused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for KeysRefused {}

/// Gives an error of object_store its kind, and a message for people.
pub(super) fn explain(error: object_store::Error) -> io::Error {
    let transport = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source())
        .find_map(|error| error.downcast_ref::<HttpError>());
    if let Some(transport) = transport {
        return explain_transport(transport);
    }
    let kind = match error {
        object_store::Error::Precondition { .. } => return changed(),
        object_store::Error::NotFound { .. } => ErrorKind::NotFound,
        object_store::Error::PermissionDenied { .. } => ErrorKind::PermissionDenied,
        _ => ErrorKind::Other,
    };
    explain_refusal(kind, &error.to_string())
}

pub(super) fn explain_transport(error: &HttpError) -> io::Error {
    let kind = match error.kind() {
        HttpErrorKind::Unknown => ErrorKind::Other,
        HttpErrorKind::Timeout => ErrorKind::TimedOut,
        _ => ErrorKind::NotConnected,
    };
    io::Error::new(kind, reason_in(&error.source().unwrap_or(error).to_string()))
}

/// The error for a listing that the server has refused.
pub(super) fn explain_status(status: StatusCode, body: &[u8]) -> io::Error {
    let is_forbidden = status == StatusCode::FORBIDDEN;
    let kind = if is_forbidden { ErrorKind::PermissionDenied } else { ErrorKind::Other };
    explain_refusal(
        kind,
        &format!("the server answered {status} {}", String::from_utf8_lossy(body)),
    )
}

/// The S3 error code in `text` decides the kind. Without a known one, it is `by_status`.
fn explain_refusal(by_status: ErrorKind, text: &str) -> io::Error {
    let kind = match element(text, "Code").unwrap_or_default() {
        code if TRANSIENT_CODES.contains(&code) => ErrorKind::ResourceBusy,
        code if KEY_CODES.contains(&code) => {
            return io::Error::new(ErrorKind::PermissionDenied, KeysRefused(reason_in(text)));
        }
        "AccessDenied" => ErrorKind::PermissionDenied,
        "KeyTooLongError" | "XMinioInvalidObjectName" => ErrorKind::InvalidFilename,
        // Completed by a try whose answer was lost, or expired: the file must be looked at anew.
        "NoSuchUpload" => ErrorKind::StaleNetworkFileHandle,
        _ => by_status,
    };
    io::Error::new(kind, reason_in(text))
}

/// Keeps of the server's XML only the part that is meant for people.
fn reason_in(text: &str) -> String {
    match (element(text, "Code"), element(text, "Message")) {
        (Some(code), Some(message)) => format!("{code}: {message}"),
        _ => text.trim_end().to_owned(),
    }
}

fn element<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}
