//! The figures behind the page's charts.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::job::Job;
use crate::meetings::{Table, is_meeting, median};
use crate::scene::Scene;

/// The most rows and columns in the table of waits.
const MOST_BANDS: usize = 32;

/// Who waited for whom, with neighbouring ranks taken together in a large job.
#[derive(Serialize)]
pub struct Waiting {
    /// The ranks in each row and column.
    band: usize,
    /// By waiter, then by awaited rank: the mean over the row's ranks.
    seconds: Vec<Vec<f64>>,
    /// The ranks that were awaited longest, with the mean over all others.
    longest: Vec<(usize, f64)>,
}

/// A rank waits for the last to arrive, from its own arrival until then.
pub fn waiting(job: &Job, scene: &Scene) -> Waiting {
    let (size, band) = (job.ranks.len(), job.ranks.len().div_ceil(MOST_BANDS));
    let (mut seconds, mut awaited) =
        (vec![vec![0.0; size.div_ceil(band)]; size.div_ceil(band)], vec![0.0; size]);
    let mut note = |waiter: usize, late: usize, time: f64| {
        seconds[waiter / band][late / band] += time.max(0.0) / band as f64;
        awaited[late] += time.max(0.0) / (size - 1).max(1) as f64;
    };
    for table in job.groups.iter().map(Table::new) {
        for (_, spans) in table.rows(job, is_meeting) {
            let last = (0..spans.len()).max_by(|&a, &b| spans[a].0.total_cmp(&spans[b].0)).unwrap_or(0);
            for (side, span) in table.sides.iter().zip(&spans) {
                note(side.rank, table.sides[last].rank, spans[last].0.min(span.1) - span.0);
            }
        }
    }
    for side in job.sides() {
        for call in side.comm.point_to_point.iter().filter(|call| call.ended.is_some()) {
            let late = call.awaited.and_then(|peer| job.groups[side.group].member(peer));
            late.into_iter().for_each(|late| note(side.rank, late, call.awaited_ns as f64 / 1e9));
        }
    }
    for knot in &scene.knots {
        // One rank stands for each band, or thousands that wait for thousands would take millions of steps.
        let bands: Vec<_> = knot.waiters.chunk_by(|a, b| a / band == b / band).collect();
        for &late in &knot.absent {
            bands.iter().for_each(|waiters| {
                note(waiters[0], late, knot.seconds * waiters.len() as f64 / knot.absent.len() as f64)
            });
        }
    }
    let mut longest: Vec<_> = awaited.into_iter().enumerate().filter(|rank| rank.1 > 0.0).collect();
    longest.sort_by(|a, b| b.1.total_cmp(&a.1));
    longest.truncate(5);
    Waiting { band, seconds, longest }
}

/// Calls of one kind, and of sizes within a factor of two.
#[derive(Serialize)]
pub struct Bandwidth {
    kind: String,
    bytes: f64,
    calls: usize,
    /// The median time from the last rank's start to the last rank's end.
    seconds: f64,
    /// The same from the median rank's start.
    with_waiting: f64,
}

pub fn bandwidth(job: &Job) -> Vec<Bandwidth> {
    let mut classes: BTreeMap<_, Vec<[f64; 3]>> = BTreeMap::new();
    for table in job.groups.iter().filter(|group| group.members.len() > 1).map(Table::new) {
        for (call, spans) in table.rows(job, |shape| shape.bytes > 0 && !shape.uneven) {
            let (start, end) = spans
                .iter()
                .fold((f64::MIN, f64::MIN), |last, span| (last.0.max(span.0), last.1.max(span.1)));
            let mut times = [end - start, end - median(spans.iter().map(|span| span.0))];
            if call.shape.device {
                // The host's times say little about a GPU's. The rank that waited least spent least.
                let timed = || {
                    table
                        .sides
                        .iter()
                        .filter_map(|side| Some(side.collective(call.seq)?.gpu_ns? as f64 / 1e9))
                };
                let Some(least) = timed().reduce(f64::min) else { continue };
                times = [least, median(timed())];
            }
            let class = (&call.shape.kind, call.shape.device, call.shape.bytes.ilog2());
            classes.entry(class).or_default().extend((times[0] > 0.0).then_some([
                call.shape.bytes as f64,
                times[0],
                times[1],
            ]));
        }
    }
    let classes =
        classes.into_iter().filter(|(_, calls)| !calls.is_empty()).map(|((kind, device, _), calls)| {
            let [bytes, seconds, with_waiting] =
                [0, 1, 2].map(|field| median(calls.iter().map(|call| call[field])));
            let kind = format!("{kind}{}", if device { " on the GPU" } else { "" });
            Bandwidth { kind, bytes, calls: calls.len(), seconds, with_waiting }
        });
    classes.collect()
}
