//! What rank 0 prints: a table or JSON lines, and a progress bar on long sweeps.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use oxcl::{Algorithm, Backend, Communicator, DataType, OpKind, Protocol};

use super::shape::Op;
use super::{Args, Mode};
use crate::table::{self, Column};
use crate::{Device, log};

/// A sweep shorter than this shows no bar.
const LONG_SWEEP: Duration = Duration::from_secs(1);

const COLUMNS: [Column; 9] = [
    ("size (B)", 11),
    ("count", 11),
    ("backend", 7),
    ("algorithm", 16),
    ("protocol", 8),
    ("time (us)", 11),
    ("algbw (GB/s)", 12),
    ("busbw (GB/s)", 12),
    ("wrong", 5),
];

/// The result at one size. The fields are the JSON keys that `docs/command.md` describes.
#[derive(serde::Serialize)]
pub struct Row {
    pub op: Op,
    pub ranks: usize,
    pub hosts: usize,
    pub bytes: usize,
    pub count: usize,
    pub dtype: DataType,
    pub reduction: Option<OpKind>,
    pub device: Device,
    pub mode: Mode,
    pub backend: Backend,
    pub algorithm: Option<Algorithm>,
    pub protocol: Option<Protocol>,
    pub channels: Option<u16>,
    pub time_us: f64,
    pub algbw_gbs: f64,
    pub busbw_gbs: f64,
    pub bytes_sent: Option<u64>,
    pub wrong: u64,
    pub buffer_bytes: u64,
    pub peak_resident_bytes: Option<u64>,
}

pub struct Report {
    prints: bool,
    json: bool,
    needs_header: bool,
    bar: ProgressBar,
    began: Instant,
}

impl Report {
    pub fn new(args: &Args, comm: &Communicator, sizes: usize) -> Self {
        let prints = comm.rank() == 0;
        if prints && !args.json && cfg!(debug_assertions) {
            log::say("warning: this is a debug build; measure with --release");
        }
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len} batches, {elapsed}");
        let bar =
            ProgressBar::with_draw_target(Some((sizes * args.batches) as u64), ProgressDrawTarget::hidden())
                .with_style(style.expect("the template is valid"))
                .with_finish(ProgressFinish::AndClear);
        Self { prints, json: args.json, needs_header: true, bar, began: Instant::now() }
    }

    /// Counts one batch.
    pub fn advance(&self) {
        if self.prints && self.bar.is_hidden() && self.began.elapsed() > LONG_SWEEP {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.inc(1);
    }

    pub fn print(&mut self, row: &Row, out: &mut impl Write) -> io::Result<()> {
        if !self.prints {
            return Ok(());
        }
        let text = match (self.json, std::mem::take(&mut self.needs_header)) {
            (true, _) => serde_json::to_string(row)?,
            (false, true) => [title(row), table::header(&COLUMNS), cells(row)].join("\n"),
            (false, false) => cells(row),
        };
        self.bar.suspend(|| writeln!(out, "{text}"))
    }
}

fn title(row: &Row) -> String {
    let Row { op, dtype, ranks, .. } = row;
    let reduction = row.reduction.map(|op| format!(" {op}")).unwrap_or_default();
    let data = if *op == Op::Barrier { String::new() } else { format!(" of {dtype}{reduction}") };
    format!("# {op}{data}; ranks: {ranks}, device: {:?}, mode: {:?}", row.device, row.mode).to_lowercase()
}

fn cells(row: &Row) -> String {
    let cells = [
        row.bytes.to_string(),
        row.count.to_string(),
        row.backend.to_string(),
        row.algorithm.map_or("-", Algorithm::name).to_owned(),
        row.protocol.map_or("-", Protocol::name).to_owned(),
        format!("{:.2}", row.time_us),
        format!("{:.2}", row.algbw_gbs),
        format!("{:.2}", row.busbw_gbs),
        row.wrong.to_string(),
    ];
    table::row(&COLUMNS, &cells)
}
