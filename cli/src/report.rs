//! Prints results for people or as JSON.

use std::io::{self, Write};

use anyhow::{Error, Result};
use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub struct Reporter {
    pub json: bool,
}

impl Reporter {
    pub fn result(self, lines: &[String], data: &Value) -> Result<()> {
        let text = if self.json { data.to_string() } else { printable(lines) };
        Ok(writeln!(io::stdout().lock(), "{text}")?)
    }

    pub fn failure(self, error: &Error) {
        self.diagnose("error", &format!("{error:#}"));
    }

    /// Tells of something that was left out, without failing.
    pub fn warning(self, message: &str) {
        self.diagnose("warning", message);
    }

    fn diagnose(self, kind: &str, message: &str) {
        let text =
            if self.json { json!({ kind: message }).to_string() } else { printable(&[format!("mxpred: {message}")]) };
        // With nowhere to report to, the exit status has to do.
        let _ = writeln!(io::stderr(), "{text}");
    }
}

/// Names come from model files, and must not steer the terminal.
fn printable(lines: &[String]) -> String {
    lines.iter().map(|line| line.replace(char::is_control, "\u{fffd}")).collect::<Vec<_>>().join("\n")
}

/// Whether the reader, such as `head`, has had enough.
pub fn is_closed_pipe(error: &Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}
