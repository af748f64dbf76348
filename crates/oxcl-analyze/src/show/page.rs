//! The report as one page that needs nothing else.
//!
//! All that comes from dumps travels as JSON, and the page's script sets it as text, never as markup.

use std::collections::HashMap;
use std::io::{self, Write};

use oxcl_trace::dump::{Call, CallState};
use serde::Serialize;
use serde_json::json;

use super::charts;
use crate::job::Side;
use crate::scene::Doing;
use crate::{Report, words};

const COLUMNS: usize = 10;
const MOST_GROUPS: usize = 5;
/// How many calls of any kind the page has for each rank.
const HISTORY: usize = 8;

/// Each text once, since most ranks have the same.
#[derive(Default)]
struct Texts(HashMap<String, usize>);

impl Texts {
    fn number(&mut self, text: String) -> usize {
        let next = self.0.len();
        *self.0.entry(text).or_insert(next)
    }

    fn list(self) -> Vec<String> {
        let mut list = vec![String::new(); self.0.len()];
        self.0.into_iter().for_each(|(text, number)| list[number] = text);
        list
    }
}

/// One collective, for all ranks.
#[derive(Serialize)]
struct Column<'a> {
    group: &'a str,
    seq: u64,
    kind: &'a str,
    /// What most ranks called.
    call: usize,
    #[serde(skip)]
    at: usize,
}

/// A call's text, its state, and its time in microseconds.
type Cell = (usize, &'static str, u64);

impl Report<'_> {
    fn cell(&self, side: Side, call: &Call, texts: &mut Texts) -> Cell {
        let (group, rank) = (&self.job.groups[side.group], &self.job.ranks[side.rank]);
        let end = call.ended.map_or(self.scene.places[side.rank].until, |at| rank.at(at));
        let state = match call.state {
            CallState::Done => "done",
            CallState::Queued => "queued",
            _ => "waiting",
        };
        let text =
            texts.number(format!("{} on {}", words::call(group, call.seq, &call.shape, false), group.label));
        (text, state, call.started.map_or(0, |start| ((end - rank.at(start)) * 1e6) as u64))
    }

    /// The last collectives up to the fault, on the communicators that it concerns.
    fn columns(&self, texts: &mut Texts) -> Vec<Column<'_>> {
        let mut groups = crate::job::sorted(self.verdict.groups.iter().copied());
        groups.retain(|&at| self.job.groups[at].sides.iter().any(|side| side.comm.begun > 0));
        groups.truncate(MOST_GROUPS);
        if groups.is_empty() {
            let busiest = |&at: &usize| {
                self.job.groups[at].sides.iter().map(|side| side.comm.collectives.len()).sum::<usize>()
            };
            groups.extend((0..self.job.groups.len()).max_by_key(busiest));
        }
        let mut columns = Vec::new();
        for &at in &groups {
            let group = &self.job.groups[at];
            let awaited = self
                .scene
                .knots
                .iter()
                .filter(|knot| knot.group == at && knot.collective)
                .map(|knot| knot.call.seq)
                .max();
            let newest =
                group.sides.iter().filter_map(|side| side.comm.collectives.last()).map(|call| call.seq).max();
            let Some(last) = self.verdict.seq.or(awaited).or(newest) else { continue };
            for seq in last.saturating_sub((COLUMNS / groups.len() - 1) as u64)..=last {
                let mut votes: HashMap<_, (usize, Side, &Call)> = HashMap::new();
                for (side, call) in group.sides.iter().filter_map(|&side| Some((side, side.collective(seq)?)))
                {
                    votes.entry(&call.shape).or_insert((0, side, call)).0 += 1;
                }
                if let Some((_, side, call)) = votes.into_values().max_by_key(|vote| (vote.0, !vote.1.rank)) {
                    let text = self.cell(side, call, texts).0;
                    columns.push(Column { group: &group.label, seq, kind: &call.shape.kind, call: text, at });
                }
            }
        }
        columns
    }

    /// Writes the page.
    pub fn write_html(&self, out: &mut impl Write) -> io::Result<()> {
        let (job, mut texts) = (&self.job, Texts::default());
        let columns = self.columns(&mut texts);
        let mut cells = vec![vec![None; columns.len()]; job.ranks.len()];
        for (index, column) in columns.iter().enumerate() {
            let group = &job.groups[column.at];
            for &rank in group.members.iter().flatten() {
                let known = self.scene.places[rank].doing != Doing::Unknown;
                cells[rank][index] = Some((column.call, if known { "absent" } else { "unknown" }, 0));
            }
            for &side in &group.sides {
                let forgotten = side.comm.collectives.first().is_some_and(|first| first.seq > column.seq);
                match side.collective(column.seq) {
                    Some(call) => cells[side.rank][index] = Some(self.cell(side, call, &mut texts)),
                    None if forgotten => cells[side.rank][index] = Some((column.call, "unknown", 0)),
                    None => {}
                }
            }
        }
        let mut rows = Vec::new();
        for ((number, rank), cells) in job.ranks.iter().enumerate().zip(cells) {
            let rings = rank.sides.iter().flat_map(|&side| {
                [&side.comm.collectives, &side.comm.point_to_point].map(|calls| (side, calls))
            });
            let mut last: Vec<_> = rings
                .flat_map(|(side, calls)| calls.iter().rev().take(HISTORY).map(move |call| (side, call)))
                .collect();
            last.sort_by_key(|(_, call)| call.enqueued);
            let history: Vec<_> = last[last.len().saturating_sub(HISTORY)..]
                .iter()
                .map(|&(side, call)| self.cell(side, call, &mut texts))
                .collect();
            let state = match self.scene.places[number].doing {
                _ if self.is_accused(number) => "accused",
                Doing::Calling | Doing::Joining => "waiting",
                Doing::Outside | Doing::Closed => "done",
                Doing::Unknown => "unknown",
            };
            let (host, doing) = (rank.host.unwrap_or_default().to_owned(), self.scene.describe(job, number));
            let (pid, step) = (rank.dump.map(|dump| dump.pid), rank.dump.and_then(|dump| dump.training.step));
            rows.push((state, texts.number(host), texts.number(doing), pid, step, cells, history));
        }
        let data = json!({
            "report": self.as_json(),
            "columns": columns,
            "ranks": rows,
            "texts": texts.list(),
            "waiting": charts::waiting(job, &self.scene),
            "bandwidth": charts::bandwidth(job),
        });
        // In JSON, `<` occurs only in strings. Without it, no text can end the element that holds the data.
        let data = data.to_string().replace('<', "\\u003c");
        let (style, script) = (include_str!("page.css"), include_str!("page.js"));
        write!(out, include_str!("page.html"), style = style, data = data, script = script)
    }
}
