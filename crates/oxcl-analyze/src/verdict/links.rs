//! Links on which data crawls, next to the job's other links.
//!
//! The sender's kernel must have found the link slow, and the receiver must have lost time to it in the middle of
//! messages. A late sender plays no part in either.

use std::collections::BTreeMap;

use oxcl_trace::dump::Communicator;

use super::{Kind, Verdict};
use crate::job::{Job, sorted};
use crate::words::{self, count, duration, located, rate};

const MIB: f64 = (1 << 20) as f64;
/// A slow link takes this many times as long as the job's good ones.
const SLOWER: f64 = 5.0;
/// Its receiver has waited for this many messages, and spent this long and this share of its time in calls in
/// the middle of them.
const LEAST_MESSAGES: u64 = 8;
const LEAST_SECONDS: f64 = 0.1;
const LEAST_SHARE: f64 = 0.05;

#[derive(Clone, Copy)]
struct Link {
    from: usize,
    to: usize,
    group: usize,
    /// As the sender's kernel saw it.
    seconds_per_byte: f64,
    /// The last messages that the receiver waited for, and the time that they took.
    messages: u64,
    seconds: f64,
    /// The share of the receiver's time in calls that all its bytes would take at that pace.
    share: f64,
}

/// The links that their senders have timed, each from the communicator that lost most time to it.
fn links(job: &Job) -> Vec<Link> {
    let mut links = BTreeMap::new();
    for (at, group) in job.groups.iter().enumerate() {
        let mut own = BTreeMap::new();
        let ends =
            || group.sides.iter().flat_map(|side| side.comm.links.iter().map(move |link| (side, link)));
        for (side, link) in ends().filter(|(_, link)| link.nanos_per_mib > 0) {
            let Some(to) = group.member(link.peer) else { continue };
            let (from, seconds_per_byte) = (side.rank, link.nanos_per_mib as f64 / 1e9 / MIB);
            own.insert(
                (from, to),
                Link { from, to, group: at, seconds_per_byte, messages: 0, seconds: 0.0, share: 0.0 },
            );
        }
        for (side, seen) in ends().filter(|(_, link)| link.bytes > 0) {
            let Some(link) = group.member(seen.peer).and_then(|from| own.get_mut(&(from, side.rank))) else {
                continue;
            };
            let Communicator { statistics, peers, .. } = side.comm;
            let in_calls: f64 = statistics.iter().map(|kind| kind.total_ns as f64 / 1e9).sum();
            let received = peers
                .binary_search_by_key(&seen.peer, |peer| peer.rank)
                .map_or(0, |at| peers[at].received_bytes);
            (link.messages, link.seconds) = (seen.messages, seen.nanos as f64 / 1e9);
            link.share = link.seconds * received.max(seen.bytes) as f64 / seen.bytes as f64 / in_calls;
        }
        for (ends, link) in own {
            let kept: &mut Link = links.entry(ends).or_insert(link);
            *kept = if link.seconds > kept.seconds { link } else { *kept };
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
    let is_costly = |link: &&Link| {
        link.messages >= LEAST_MESSAGES && link.seconds >= LEAST_SECONDS && link.share >= LEAST_SHARE
    };
    let worst =
        links.iter().filter(is_slow).filter(is_costly).max_by(|a, b| a.seconds.total_cmp(&b.seconds))?;
    // A receiver that waits for one slow link hardly notices the next, so the senders say how far the trouble reaches.
    let is_like_it = |link: &&Link| 2.0 * link.seconds_per_byte >= worst.seconds_per_byte;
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
            (rate(1.0 / link.seconds_per_byte), count(link.messages as usize, "large message"));
        let (from, to, seconds) = (link.from, link.to, duration(link.seconds));
        verdict.evidence.push(format!(
            "from rank {from} to rank {to}, data moved at {pace}; rank {to} spent {seconds} in the middle of {messages}"
        ));
    }
    verdict
        .evidence
        .extend((slow.len() > 4).then(|| format!("{} are as slow", count(slow.len() - 4, "more link"))));
    verdict.evidence.push(format!("on the job's good links, it moved at {} or more", rate(1.0 / good)));
    let hosts = words::few(&verdict.hosts, ", ");
    verdict.advice =
        Some(format!("Check the interfaces, cables and switch ports of {hosts}, and what else uses them."));
    (verdict.cost_seconds, verdict.groups) = (Some(worst.seconds), vec![worst.group]);
    Some(verdict)
}
