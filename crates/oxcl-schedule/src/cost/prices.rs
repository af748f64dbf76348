//! The cost model's constants, all in one table, and the time of one round. Times are in microseconds.
//!
//! Those of shared memory, loopback and shared cores are fitted to `python3 -m bench model`. The rest are estimates.

use super::Fabric;

/// One kind of link.
#[derive(Clone, Copy)]
struct Link {
    /// The time of a round's first message.
    latency: f64,
    /// What each further message adds.
    message: f64,
    /// The time that a message takes of both ends' cores together.
    work: f64,
    gigabytes_per_second: f64,
}

const SHARED_MEMORY: Link = Link { latency: 0.45, message: 0.2, work: 0.45, gigabytes_per_second: 8.0 };
const LOOPBACK: Link = Link { latency: 8.0, message: 6.0, work: 10.0, gigabytes_per_second: 2.6 };
const DEVICE_MEMORY: Link = Link { latency: 0.0, message: 0.2, work: 0.0, gigabytes_per_second: 250.0 };
/// A host's ranks share this bandwidth.
const NETWORK: Link = Link { latency: 25.0, message: 8.0, work: 0.0, gigabytes_per_second: 1.0 };

/// What every round costs besides its messages.
const DEVICE_ROUND: f64 = 5.0;
const CROWDED_DEVICE_ROUND: f64 = 150.0;
/// What a round costs for each rank that has to get its turn on a shared core.
const CONTEXT_SWITCH: f64 = 1.6;

/// A link takes about 100 us to open, and memory to keep. A rank can afford this many; each further one
/// is charged to the call as if a hundred calls shared its opening.
const FREE_PEERS: f64 = 16.0;
const PEER: f64 = 1.0;

/// Messages one way, in whichever direction has more.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Flow {
    pub messages: f64,
    pub bytes: f64,
}

impl Flow {
    pub const NONE: Self = Self { messages: 0.0, bytes: 0.0 };

    /// `messages` of `bytes` each.
    pub fn of(messages: f64, bytes: f64) -> Self {
        Self { messages, bytes: messages * bytes }
    }

    /// As much as `ranks` ranks with this flow have together.
    pub fn times(self, ranks: f64) -> Self {
        Self { messages: self.messages * ranks, bytes: self.bytes * ranks }
    }

    pub fn max(self, other: Self) -> Self {
        Self { messages: self.messages.max(other.messages), bytes: self.bytes.max(other.bytes) }
    }
}

impl Link {
    fn time(self, flow: Flow) -> f64 {
        if flow.messages == 0.0 {
            return 0.0;
        }
        self.latency
            + (flow.messages - 1.0).max(0.0) * self.message
            + flow.bytes / (self.gigabytes_per_second * 1e3)
    }
}

/// The traffic of one round.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Load {
    /// The busiest rank's, inside its host.
    pub near: Flow,
    /// That of all ranks together, inside the busiest host.
    pub all_near: Flow,
    /// Between hosts: the messages of the busiest rank, and the bytes of the busiest host.
    pub far: Flow,
}

/// The time of a round, where the fullest host has `most` ranks. Traffic inside and between hosts overlaps.
pub(super) fn round(fabric: Fabric, most: f64, Load { near, all_near, far }: Load) -> f64 {
    let link = match (fabric.shared_memory, fabric.device) {
        (false, _) => LOOPBACK,
        (true, false) => SHARED_MEMORY,
        (true, true) => DEVICE_MEMORY,
    };
    let (alone, crowding) = (link.time(near).max(NETWORK.time(far)), f64::from(fabric.crowding));
    match (fabric.device, fabric.crowding > 1) {
        (false, false) => alone,
        (true, false) => DEVICE_ROUND + alone,
        (true, true) => CROWDED_DEVICE_ROUND + alone,
        // Shared cores have to do the work of all their ranks, so the fewest messages win, not the fewest rounds.
        (false, true) => {
            let work = all_near.messages * link.work + all_near.bytes / (link.gigabytes_per_second * 1e3);
            // The busiest rank does only its own end of each message, while its peers do the other.
            let own = link.time(near) * (0.5 + 0.5 / near.messages.max(1.0));
            CONTEXT_SWITCH * crowding + own.max(NETWORK.time(far)).max(work / (most / crowding).max(1.0))
        }
    }
}

/// The charge on a call whose busiest rank needs links to `peers` others.
pub(super) fn links(peers: f64) -> f64 {
    (peers - FREE_PEERS).max(0.0) * PEER
}
