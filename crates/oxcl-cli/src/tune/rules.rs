//! From times to the rows of a tuner file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use oxcl::tuning::Rule;
use oxcl_core::Error;
use oxcl_tune::{COLLECTIVES, COLUMNS};
use serde_json::Value;

use super::Timing;
use crate::Result;

/// The default stays unless another is this much quicker: less may be noise.
const MARGIN: f64 = 1.03;
/// A time speaks for sizes up to this factor from its own. The cost model has the gaps.
const REACH: u64 = 4;
/// Below the first, a call's time no longer depends on its size; above the second, only bandwidth counts.
const TINY: u64 = 64;
const HUGE: u64 = 16 << 20;
const MOST_MIB: u64 = 64;

pub(super) fn median(times: &[f64]) -> f64 {
    *times.to_vec().select_nth_unstable_by(times.len() / 2, f64::total_cmp).1
}

/// The times of `native`'s collectives in saved output. Launchers may have added lines of their own.
pub(super) fn read_timings(paths: &[PathBuf]) -> Result<Vec<Timing>> {
    let (mut timings, mut conditions) = (Vec::new(), BTreeMap::new());
    for path in paths {
        let text = oxcl_tune::read_text("file of times", path, MOST_MIB)?;
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| line.trim_start().starts_with('{')) {
            let mistake = |problem: String| Error::invalid(format!("{}:{number}: {problem}", path.display()));
            let row: Value = serde_json::from_str(line).map_err(|error| mistake(error.to_string()))?;
            let is_other_call =
                row["op"].as_str().is_some_and(|op| !COLLECTIVES.iter().any(|it| it.name() == op));
            if is_other_call || row["backend"].as_str().is_some_and(|backend| backend != "native") {
                continue;
            }
            let timing: Timing =
                serde::Deserialize::deserialize(&row).map_err(|error| mistake(error.to_string()))?;
            if row["wrong"].as_u64().is_some_and(|wrong| wrong > 0) {
                return Err(mistake("this run gave wrong results".to_owned()).into());
            } else if timing.time_us < 0.0 || timing.ranks == 0 || timing.hosts == Some(0) {
                return Err(mistake("expected time_us, ranks and hosts to be positive".to_owned()).into());
            }
            for key in ["dtype", "device", "mode"].into_iter().filter(|&key| !row[key].is_null()) {
                let first = conditions
                    .entry((timing.op, timing.ranks, timing.hosts, key))
                    .or_insert(row[key].clone());
                if *first != row[key] {
                    return Err(mistake(format!(
                        "{key} is {}, but {first} in the times that it would compete with",
                        row[key]
                    ))
                    .into());
                }
            }
            timings.push(timing);
        }
    }
    Ok(timings)
}

/// The best of the times for one call at one size, as a rule for just that size.
fn winner(timings: &[&Timing]) -> Rule {
    let mut repeats: BTreeMap<_, Vec<f64>> = BTreeMap::new();
    for timing in timings {
        let time = if timing.default { timing.time_us / MARGIN } else { timing.time_us };
        repeats.entry((timing.algorithm, timing.protocol, timing.channels)).or_default().push(time);
    }
    let best = repeats.into_iter().min_by(|a, b| median(&a.1).total_cmp(&median(&b.1)));
    let ((algorithm, protocol, channels), _) = best.expect("a size is known from its times");
    let Timing { op, bytes, ranks, hosts, .. } = *timings[0];
    let mut rule = Rule::new(op, bytes..=bytes).algorithm(algorithm);
    (rule.protocol, rule.channels, rule.ranks, rule.hosts) = (protocol, channels, Some(ranks), hosts);
    rule
}

/// Widens each rule, of one call in order of size, to meet its neighbours, and joins those that then can.
fn widen(points: &[Rule]) -> Vec<Rule> {
    let between =
        |low: &Rule, high: &Rule| (u128::from(low.min_bytes) * u128::from(high.min_bytes)).isqrt() as u64;
    let mut rules: Vec<Rule> = Vec::new();
    for (at, point) in points.iter().enumerate() {
        let (size, mut rule) = (point.min_bytes, *point);
        let lowest = if size <= TINY { 0 } else { size / REACH };
        let highest = if size >= HUGE { u64::MAX } else { size.max(TINY / REACH) * REACH };
        rule.min_bytes = at.checked_sub(1).map_or(0, |below| between(&points[below], point) + 1).max(lowest);
        rule.max_bytes = points.get(at + 1).map_or(u64::MAX, |above| between(point, above)).min(highest);
        let choice = |rule: &Rule| (rule.algorithm, rule.protocol, rule.channels);
        match rules.last_mut() {
            Some(last) if choice(last) == choice(&rule) => last.max_bytes = rule.max_bytes,
            _ => rules.push(rule),
        }
    }
    rules
}

pub(super) fn tuner_file(timings: &[Timing], subject: &str) -> String {
    let mut calls: BTreeMap<_, BTreeMap<u64, Vec<&Timing>>> = BTreeMap::new();
    for timing in timings {
        let sizes = calls.entry((timing.ranks, timing.hosts, timing.op)).or_default();
        sizes.entry(timing.bytes).or_default().push(timing);
    }
    let rules =
        calls.values().flat_map(|sizes| widen(&sizes.values().map(|it| winner(it)).collect::<Vec<_>>()));
    let rows: String = rules.map(|rule| format!("{rule}\n")).collect();
    format!("# Written by oxcl {} from {subject}.\n# {}\n{rows}", oxcl::VERSION, COLUMNS.join(","))
}
