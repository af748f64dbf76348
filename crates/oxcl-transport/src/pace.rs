//! How fast large messages come in over a link, which tells a slow link from a late sender.
//!
//! The clock starts when a message's first bytes are seen, so a late sender adds nothing. A message that was
//! already there when the rank first looked says nothing about the link, and is left out.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oxcl_core::lock;

/// Shorter messages come in one burst on any link.
const LARGE: usize = 32 << 10;
/// How many messages a link remembers.
const KEPT: usize = 64;

/// The last large messages that a rank waited for on one link: their bytes, and the time from the first to the last.
pub(crate) type Samples = Arc<Mutex<VecDeque<(usize, Duration)>>>;

/// Times the messages of one link.
#[derive(Default)]
pub(crate) struct Pace {
    pub samples: Samples,
    waited: bool,
    began: Option<Instant>,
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
            let mut samples = lock(&self.samples);
            if samples.len() == KEPT {
                samples.pop_front();
            }
            samples.push_back((bytes, took));
        }
    }
}

/// How the last large messages from one peer came in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Arrivals {
    /// The sender.
    pub peer: usize,
    /// How many messages were timed.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Their time from first byte to last, in all.
    pub nanos: u64,
    /// Three quarters of them took at least this long per MiB. A few stalls of either process do not move it.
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
            let all: Vec<_> = links.iter().flat_map(|link| lock(&link.1).clone()).collect();
            let per_mib =
                |&(bytes, took): &(usize, Duration)| ((took.as_nanos() << 20) / bytes as u128) as u64;
            let mut paces: Vec<_> = all.iter().map(per_mib).collect();
            paces.sort_unstable();
            Some(Arrivals {
                peer: links[0].0,
                messages: all.len() as u64,
                bytes: all.iter().map(|sample| sample.0 as u64).sum(),
                nanos: all.iter().map(|sample| sample.1.as_nanos() as u64).sum(),
                nanos_per_mib: *paces.get(paces.len() / 4)?,
            })
        };
        lock(&self.0).chunk_by(|a, b| a.0 == b.0).filter_map(summary).collect()
    }
}
