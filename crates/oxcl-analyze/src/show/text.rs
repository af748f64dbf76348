//! The report for a terminal: the verdict first, and about one screen at any size of job.

use std::io::{self, Write};

use crate::words::{self, count, printable};
use crate::{Kind, Report};

const MOST_ROWS: usize = 12;
const WIDEST_RANKS: usize = 28;

impl Report<'_> {
    /// Writes the report for people; with `color`, for a terminal.
    pub fn write_text(&self, out: &mut impl Write, color: bool) -> io::Result<()> {
        let verdict = &self.verdict;
        let paint = |code: &str, text: &str| match color {
            true => format!("\x1b[{code}m{}\x1b[0m", printable(text)),
            false => printable(text),
        };
        let alarm = match verdict.kind {
            Kind::Healthy => "1;32",
            Kind::Straggler | Kind::SlowLink | Kind::Unknown => "1;33",
            _ => "1;31",
        };
        writeln!(out, "{}", paint(alarm, &format!("{}.", verdict.summary)))?;
        let mut section = |title: &str, lines: &mut dyn Iterator<Item = String>| {
            for (at, line) in lines.enumerate() {
                if at == 0 {
                    writeln!(out, "\n{}", paint("1", title))?;
                }
                writeln!(out, "  {}", printable(&line))?;
            }
            io::Result::Ok(())
        };
        section("Evidence", &mut verdict.evidence.iter().map(|line| format!("{line}.")))?;
        let sets = self.whereabouts();
        let rows: Vec<_> = sets.iter().take(MOST_ROWS).map(|set| (words::ranks(&set.ranks), set)).collect();
        let width =
            rows.iter().map(|row| row.0.len()).filter(|&width| width <= WIDEST_RANKS).max().unwrap_or(0);
        let rows = rows.iter().map(|(ranks, set)| {
            format!("{} {ranks:width$}  {}", if self.is_accused(set.ranks[0]) { '>' } else { ' ' }, set.doing)
        });
        let rest: usize = sets.iter().skip(MOST_ROWS).map(|set| set.ranks.len()).sum();
        let rest =
            (rest > 0).then(|| format!("  and {}, which --json and --html list", count(rest, "more rank")));
        let title = format!("The {} of job {}", count(self.job.ranks.len(), "rank"), self.job.id);
        section(&title, &mut rows.chain(rest))?;
        section("Notes", &mut verdict.notes.iter().map(|line| format!("{line}.")))?;
        section("Next", &mut verdict.advice.iter().cloned())
    }
}
