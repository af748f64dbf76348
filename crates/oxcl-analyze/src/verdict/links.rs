//! Links on which data crawls, next to the job's other links.
//!
//! Ranks time large messages from their first byte to their last, so a late sender plays no part here.

use std::collections::BTreeMap;

use super::{Kind, Verdict};
use crate::job::{Job, Side, sorted};
use crate::words::{self, count, duration, located, rate};

const MIB: f64 = (1 << 20) as f64;
/// A slow link takes this many times as long as the job's good ones.
const SLOWER: f64 = 5.0;
/// It has shown that in this many messages, which took this many seconds.
const LEAST_MESSAGES: u64 = 8;
const LEAST_SECONDS: f64 = 0.1;
/// It accounts for this share of the time that its receiver spent in calls.
const LEAST_SHARE: f64 = 0.1;
/// Seconds per byte below which a message came in one piece, and its time says no more.
const INSTANT: f64 = 1e-9;

#[derive(Clone, Copy)]
struct Link {
    from: usize,
    to: usize,
    group: usize,
    messages: u64,
    bytes: f64,
    /// The time that those messages took.
    seconds: f64,
    /// Three quarters of them were at least this slow, which a few stalls of either process do not bring about.
    seconds_per_byte: f64,
    /// The share of the receiver's time in calls that all its bytes would take at their mean pace.
    share: f64,
}

/// One entry for each sender and receiver, from the communicator that used the link most.
fn links(job: &Job) -> Vec<Link> {
    let mut links = BTreeMap::new();
    for side in job.sides() {
        let in_calls: f64 = side.comm.statistics.iter().map(|kind| kind.total_ns as f64 / 1e9).sum();
        let received: BTreeMap<_, _> =
            side.comm.peers.iter().map(|peer| (peer.rank, peer.received_bytes)).collect();
        for link in &side.comm.links {
            let Some(from) = job.groups[side.group].member(link.peer) else { continue };
            let seconds_per_byte = link.nanos_per_mib as f64 / 1e9 / MIB;
            let (bytes, seconds) = (link.bytes as f64, link.nanos as f64 / 1e9);
            let all = received.get(&link.peer).copied().unwrap_or(0).max(link.bytes) as f64;
            let (Side { rank: to, group, .. }, share) = (side, seconds * all / bytes / in_calls);
            let link =
                Link { from, to, group, messages: link.messages, bytes, seconds, seconds_per_byte, share };
            let kept = links.entry((from, side.rank)).or_insert(link);
            *kept = if link.messages > kept.messages { link } else { *kept };
        }
    }
    links.into_values().collect()
}

pub fn judge(job: &Job) -> Option<Verdict> {
    let host = |rank: usize| job.ranks[rank].host;
    let (inside, between): (Vec<_>, Vec<_>) =
        links(job).into_iter().partition(|link| host(link.from) == host(link.to));
    compare(job, between).or_else(|| compare(job, inside))
}

fn compare(job: &Job, mut links: Vec<Link>) -> Option<Verdict> {
    links.sort_by(|a, b| a.seconds_per_byte.total_cmp(&b.seconds_per_byte));
    // With one bad host among three, two thirds of the links are slow.
    let good = links.get(links.len() / 4)?.seconds_per_byte;
    let is_slow = |link: &&Link| link.seconds_per_byte >= SLOWER * good;
    let is_proven = |link: &&Link| {
        link.messages >= LEAST_MESSAGES
            && link.bytes * link.seconds_per_byte >= LEAST_SECONDS
            && link.share >= LEAST_SHARE
    };
    let worst =
        links.iter().filter(is_slow).filter(is_proven).max_by(|a, b| a.seconds.total_cmp(&b.seconds))?;
    // Less proof is needed to show how far the trouble reaches.
    let is_like_it = |link: &&Link| {
        link.messages >= LEAST_MESSAGES / 2 && SLOWER * link.seconds_per_byte >= worst.seconds_per_byte
    };
    let slow: Vec<_> = links.iter().rev().filter(is_slow).filter(is_like_it).collect();
    let host = |rank: usize| job.ranks[rank].host;
    let touches = |link: &Link, end: usize| host(link.from) == host(end) || host(link.to) == host(end);
    let common: Vec<_> = [worst.from, worst.to]
        .into_iter()
        .filter(|&end| slow.iter().all(|link| touches(link, end)))
        .collect();
    let ends = sorted(slow.iter().flat_map(|link| [link.from, link.to]));
    let (ranks, summary) = match common[..] {
        // Many slow links with nothing in common are how the network is built.
        [] if 4 * slow.len() > links.len() => return None,
        [end] => {
            let ranks: Vec<_> = ends.into_iter().filter(|&rank| host(rank) == host(end)).collect();
            let summary = format!("the links of {} are slow", located(job, &ranks));
            (ranks, summary)
        }
        _ if slow.len() == 1 => (
            ends,
            format!("the link from {} to {} is slow", located(job, &[worst.from]), located(job, &[worst.to])),
        ),
        _ => (ends.clone(), format!("the links between {} are slow", located(job, &ends))),
    };
    let mut verdict = Verdict::new(job, Kind::SlowLink, ranks, summary);
    for link in slow.iter().take(4) {
        let (pace, messages) =
            (rate(link.bytes / link.seconds), count(link.messages as usize, "large message"));
        let (from, to, seconds) = (link.from, link.to, duration(link.seconds));
        verdict.evidence.push(format!(
            "from rank {from} to rank {to}, data came at {pace}: the last {messages} took {seconds}"
        ));
    }
    verdict
        .evidence
        .extend((slow.len() > 4).then(|| format!("{} are as slow", count(slow.len() - 4, "more link"))));
    let good = if good < INSTANT { format!("over {}", rate(1.0 / INSTANT)) } else { rate(1.0 / good) };
    verdict.evidence.push(format!("on the job's good links, it came at {good}"));
    let hosts = words::few(&verdict.hosts, ", ");
    verdict.advice =
        Some(format!("Check the interfaces, cables and switch ports of {hosts}, and what else uses them."));
    (verdict.cost_seconds, verdict.groups) = (Some(worst.seconds), vec![worst.group]);
    Some(verdict)
}
