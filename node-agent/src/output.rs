//! What commands print.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use serde::Serialize;

/// A longer cell is shown whole, but does not widen the other rows.
const WIDEST_COLUMN: usize = 253;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Writes a report to stdout. A reader that has left, such as `head`, is no error.
    pub fn print(self, report: &(impl Serialize + Display)) -> io::Result<()> {
        let text = match self {
            Self::Text => report.to_string(),
            Self::Json => serde_json::to_string_pretty(report)?,
        };
        print_text(&text)
    }
}

/// A reader that has gone, as `head` does, is no error.
pub fn print_text(text: &str) -> io::Result<()> {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Commands exit 0 only if what they report is good.
pub fn exit_code(good: bool) -> ExitCode {
    if good {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Escapes control characters, so that a name cannot drive a terminal or forge a line.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// `text` in `style`, if stdout is a terminal that has colour.
pub fn paint(style: anstyle::Style, text: &str) -> String {
    match anstream::AutoStream::choice(&io::stdout()) {
        anstream::ColorChoice::Never => text.to_owned(),
        _ => format!("{style}{text}{style:#}"),
    }
}

/// `1 link`, `2 addresses`.
pub fn count(number: usize, noun: &str) -> String {
    let ending = match number {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{number} {noun}{ending}")
}

/// Keeps the first `most` items, and says how many more there were.
pub fn abridge(items: &mut Vec<String>, most: usize) {
    if let more @ 1.. = items.len().saturating_sub(most) {
        items.truncate(most);
        items.push(format!("and {more} more"));
    }
}

/// Lines of aligned columns, with every cell made printable.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<[String; N]> = std::iter::once(header.map(str::to_owned))
        .chain(rows.into_iter().map(|row| row.map(|cell| printable(&cell))))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.max().unwrap_or(0).min(WIDEST_COLUMN)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths);
        let padded: String = cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        format!("{}\n", padded.trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_huge_cell_is_shown_whole_and_pads_no_other_row() {
        let huge = "x".repeat(100_000);
        let rows = [[huge.clone(), huge.clone()], ["a".into(), "b".into()]];
        let text = table(["A", "B"], rows);
        assert_eq!(text.matches(&huge).count(), 2);
        assert!(text.len() < 201_000);
    }
}
