//! What one check has found, and how to mend it.

use std::fmt::Display;

use mayfly_staging::printable;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    Ok,
    /// Jobs work, but not all of them, or not as well as they could.
    Warning,
    Problem,
}

/// The field names are a promise to users.
#[derive(Serialize)]
pub(crate) struct Finding {
    check: &'static str,
    pub(crate) level: Level,
    text: String,
    remedy: Option<String>,
}

impl Level {
    pub(crate) fn of(
        self,
        check: &'static str,
        text: impl Display,
        remedy: impl Display,
    ) -> Finding {
        Finding { level: self, remedy: Some(remedy.to_string()), ..Finding::ok(check, text) }
    }

    /// A finding from a message of the usual form: what is wrong, a semicolon, and what to do.
    pub(super) fn of_message(
        self,
        check: &'static str,
        message: impl Display,
        or_else: &str,
    ) -> Finding {
        let message = format!("{message:#}");
        let (text, remedy) = message.split_once("; ").unwrap_or((&message, or_else));
        self.of(check, text, remedy)
    }
}

impl Finding {
    pub(crate) fn ok(check: &'static str, text: impl Display) -> Finding {
        Finding { check, level: Level::Ok, text: text.to_string(), remedy: None }
    }

    pub(crate) fn lines(&self) -> String {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        let line = |level, check, text: &str| {
            format!("{level:9}{check:9}{}\n", printable(text.as_bytes()))
        };
        let remedy =
            self.remedy.iter().map(|remedy| line("", "", &format!("To mend it: {remedy}")));
        line(level, self.check, &self.text) + &remedy.collect::<String>()
    }
}
