//! The results as an SVG bar chart. Each work has its own scale, on which the longest bar is full.

use std::fmt::Write;

use super::names::{FUSE, SHIM, is_reference};
use super::results::Row;

const WIDTH: usize = 960;
const LABEL_WIDTH: usize = 450;
const BAR_WIDTH_MAX: f64 = 330.0;
const BAR_HEIGHT: usize = 15;
const GAP: usize = 10;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

fn colour(file_system: &str) -> &'static str {
    match file_system {
        name if is_reference(name) => "#c4c9cf",
        SHIM => "#0b7285",
        FUSE => "#66bcc9",
        _ => "#e8890c",
    }
}

pub(super) fn draw<'a>(works: impl Iterator<Item = &'a [Row]>) -> String {
    let (mut body, mut top) = (String::new(), GAP);
    for work in works {
        let longest = work.iter().map(|row| row.median).fold(f64::MIN_POSITIVE, f64::max);
        let (right, label) = (LABEL_WIDTH - GAP, escape(&work[0].work));
        _ = writeln!(
            body,
            r#"<text x="{right}" y="{}" text-anchor="end" font-weight="bold">{label}</text>"#,
            top + 11
        );
        for row in work {
            let width = (row.median / longest * BAR_WIDTH_MAX).max(1.0);
            let (fill, height) = (colour(&row.file_system), BAR_HEIGHT - 2);
            _ = writeln!(
                body,
                r#"<rect x="{LABEL_WIDTH}" y="{top}" width="{width:.1}" height="{height}" fill="{fill}"/>"#
            );
            let caption = format!("{} {}", escape(&row.file_system), row.amount());
            _ = writeln!(
                body,
                r#"<text x="{:.1}" y="{}">{caption}</text>"#,
                LABEL_WIDTH as f64 + width + 6.0,
                top + 11
            );
            top += BAR_HEIGHT;
        }
        top += GAP;
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{body}</svg>
"#
    )
}
