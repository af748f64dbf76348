//! How fast large messages cross a link, which tells a slow link from a late sender.
//!
//! The sender's kernel knows how long data was on its way, however the two processes are scheduled; but it counts
//! delayed acknowledgements too. The receiver knows how long it waited between a message's first byte and its last;
//! but it misses what happens while it looks elsewhere. A link is slow if both say so.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oxcl_core::lock;

use crate::os::{Departed, Socket};

/// Shorter messages come in one burst on any link.
const LARGE: usize = 32 << 10;
/// How many samples a link remembers in each direction, and how few say nothing.
const KEPT: usize = 64;
const FEWEST: usize = 6;
/// The time between two questions to the kernel grows to the longest, so that a short job has samples and in a
/// long one they span many ticks.
const INTERVAL_STEP: Duration = Duration::from_millis(4);
const LONGEST_INTERVAL: Duration = Duration::from_millis(200);

/// Numbers of bytes, and the time that they took.
#[derive(Default, Clone)]
pub struct Timings {
    incoming: VecDeque<(u64, Duration)>,
    outgoing: VecDeque<(u64, Duration)>,
}

pub(crate) type Samples = Arc<Mutex<Timings>>;

fn keep(samples: &mut VecDeque<(u64, Duration)>, bytes: u64, took: Duration) {
    if samples.len() == KEPT {
        samples.pop_front();
    }
    samples.reserve_exact(KEPT - samples.len());
    samples.push_back((bytes, took));
}

/// Times the messages of one link.
#[derive(Default)]
pub(crate) struct Pace {
    pub samples: Samples,
    waited: bool,
    began: Option<Instant>,
    asked: Option<Instant>,
    interval: Duration,
    departed: Departed,
}

impl Pace {
    /// The next message was wanted, and has not begun to arrive.
    #[inline]
    pub fn absent(&mut self) {
        self.waited = true;
    }

    /// Only part of the next message, of `bytes` in all, has arrived.
    #[inline]
    pub fn partial(&mut self, bytes: usize) {
        self.waited = true;
        if bytes >= LARGE {
            self.began.get_or_insert_with(Instant::now);
        }
    }

    /// All of it has.
    #[inline]
    pub fn whole(&mut self, bytes: usize) {
        if std::mem::take(&mut self.waited) && bytes >= LARGE {
            let took = self.began.take().map_or(Duration::ZERO, |began| began.elapsed());
            keep(&mut lock(&self.samples).incoming, bytes as u64, took);
        }
    }

    /// A message of `bytes` is about to go out on `socket`.
    pub fn sending(&mut self, socket: &Socket, bytes: usize) {
        if bytes < LARGE || self.asked.is_some_and(|asked| asked.elapsed() < self.interval) {
            return;
        }
        self.asked = Some(Instant::now());
        self.interval = LONGEST_INTERVAL.min(self.interval + INTERVAL_STEP);
        let is_news = |now: &Departed| now.bytes >= self.departed.bytes + LARGE as u64;
        if let Some(now) = Departed::of(socket).filter(is_news) {
            let before = std::mem::replace(&mut self.departed, now);
            let (bytes, busy) =
                (now.bytes - before.bytes, now.busy.saturating_sub(before.busy) + Departed::TICK);
            // A peer that is not reading is slow to acknowledge, so the link is as fast as the better measure says.
            let at_rate = now.rate.map(|rate| Duration::from_secs_f64(bytes as f64 / rate as f64));
            keep(&mut lock(&self.samples).outgoing, bytes, at_rate.map_or(busy, |time| time.min(busy)));
        }
    }
}

/// How the last large messages between this rank and one peer travelled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Arrivals {
    /// The other rank.
    pub peer: usize,
    /// How many messages from it were waited for.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Their time from first byte to last, in all.
    pub nanos: u64,
    /// The other way: in three samples of four, a MiB took this long or longer to reach the peer. 0 if unknown.
    pub nanos_per_mib: u64,
}

/// The timed links of one group.
#[derive(Default)]
pub(crate) struct Paces(Mutex<Vec<(usize, Samples)>>);

impl Paces {
    pub fn add(&self, peer: usize, samples: Samples) {
        let mut links = lock(&self.0);
        let place = links.partition_point(|link| link.0 <= peer);
        links.insert(place, (peer, samples));
    }

    /// One entry for each peer with any timed message, in rank order.
    pub fn arrivals(&self) -> Vec<Arrivals> {
        let summary = |links: &[(usize, Samples)]| {
            let all: Vec<_> = links.iter().map(|link| lock(&link.1).clone()).collect();
            let incoming = || all.iter().flat_map(|link| &link.incoming);
            let per_mib =
                |&(bytes, took): &(u64, Duration)| ((took.as_nanos() << 20) / u128::from(bytes)) as u64;
            let mut paces: Vec<_> = all.iter().flat_map(|link| &link.outgoing).map(per_mib).collect();
            paces.sort_unstable();
            let arrivals = Arrivals {
                peer: links[0].0,
                messages: incoming().count() as u64,
                bytes: incoming().map(|sample| sample.0).sum(),
                nanos: incoming().map(|sample| sample.1.as_nanos() as u64).sum(),
                nanos_per_mib: if paces.len() >= FEWEST { paces[paces.len() / 4] } else { 0 },
            };
            (arrivals.messages > 0 || arrivals.nanos_per_mib > 0).then_some(arrivals)
        };
        lock(&self.0).chunk_by(|a, b| a.0 == b.0).filter_map(summary).collect()
    }
}
