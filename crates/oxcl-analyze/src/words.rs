//! Numbers, ranks and calls, for people.

use oxcl_core::{Ranks, Signature};
use oxcl_trace::dump::Shape;

use crate::job::{Group, Job};

/// The most items that a list spells out.
const FEW: usize = 4;

fn figure(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 9.95))
}

pub fn duration(seconds: f64) -> String {
    let units = [
        (172_800.0, 86_400.0, "days"),
        (7200.0, 3600.0, "h"),
        (120.0, 60.0, "min"),
        (1.0, 1.0, "s"),
        (1e-3, 1e-3, "ms"),
    ];
    let (_, unit, name) = units.into_iter().find(|unit| seconds >= unit.0).unwrap_or((0.0, 1e-6, "µs"));
    format!("{} {name}", figure(seconds.max(0.0) / unit))
}

pub fn rate(bytes_per_second: f64) -> String {
    let (unit, name) = [(1e9, "GB/s"), (1e6, "MB/s")]
        .into_iter()
        .find(|unit| bytes_per_second >= unit.0)
        .unwrap_or((1e3, "kB/s"));
    format!("{} {name}", figure(bytes_per_second / unit))
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few, and how many more there are.
pub fn few(items: &[String], between: &str) -> String {
    match items.len() {
        ..=FEW => items.join(between),
        all => format!("{}{between}and {} more", items[..FEW - 1].join(between), all - FEW + 1),
    }
}

/// Sorted ranks, in at most a line.
pub fn ranks(ranks: &[usize]) -> String {
    let runs = || ranks.chunk_by(|a, b| a + 1 == *b);
    match ranks.len() {
        0 => "a rank that left no dump".to_owned(),
        17.. if runs().count() > 8 => {
            let shown = runs().take(6).map(<[_]>::len).sum();
            format!("{} and {} more", Ranks(&ranks[..shown]), ranks.len() - shown)
        }
        _ => Ranks(ranks).to_string(),
    }
}

/// `one` or `many`, as these ranks need.
pub fn verb<'a>(ranks: &[usize], one: &'a str, many: &'a str) -> &'a str {
    if ranks.len() > 1 { many } else { one }
}

/// `rank 2 on gpu-07`.
pub fn located(job: &Job, those: &[usize]) -> String {
    match job.hosts(those) {
        hosts if hosts.is_empty() => ranks(those),
        hosts => format!("{} on {}", ranks(those), few(&hosts, ", ")),
    }
}

pub fn capital(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// A call of `group` as errors spell it, but with the job's number for its root or peer. `how` adds how it ran.
pub fn call(group: &Group, seq: u64, shape: &Shape, how: bool) -> String {
    let signature = || {
        let mut call = Signature::new(shape.kind.parse().ok()?, shape.dtype.parse().ok()?, shape.count);
        (call.seq, call.uneven, call.device) = (seq, shape.uneven, shape.device);
        call.op = shape.op.as_deref().and_then(|op| op.parse().ok());
        call.root = shape.root.map_or(Signature::ANY_RANK, |root| group.member(root).unwrap_or(root) as u32);
        call.backend = shape.backend.parse().unwrap_or(call.backend);
        call.algorithm = shape.algorithm.as_deref().and_then(|name| name.parse().ok());
        call.protocol = shape.protocol.as_deref().and_then(|name| name.parse().ok()).unwrap_or(call.protocol);
        call.channels = shape.channels as u16;
        Some(if how { format!("{call:#}") } else { call.to_string() })
    };
    signature().unwrap_or_else(|| format!("{} #{seq}", shape.kind))
}

/// Spells out what a terminal would obey, and what would reorder the line.
pub fn printable(text: &str) -> String {
    let acts = |c: char| {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars().fold(String::new(), |mut safe, c| {
        if acts(c) {
            safe.extend(c.escape_default())
        } else {
            safe.push(c)
        }
        safe
    })
}
