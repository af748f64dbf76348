//! The cost model's constants, all in one table, and the time of one round. Times are in microseconds.

use super::Fabric;

/// One kind of link.
#[derive(Clone, Copy)]
struct Link {
    /// The time of a round's first message.
    latency: f64,
    /// What each further message adds.
    message: f64,
    gigabytes_per_second: f64,
}

const SHARED_MEMORY: Link = Link { latency: 0.3, message: 0.15, gigabytes_per_second: 8.0 };
const LOOPBACK: Link = Link { latency: 8.0, message: 8.0, gigabytes_per_second: 2.5 };
const DEVICE_MEMORY: Link = Link { latency: 0.0, message: 0.2, gigabytes_per_second: 250.0 };
/// A host's ranks share this bandwidth.
const NETWORK: Link = Link { latency: 25.0, message: 8.0, gigabytes_per_second: 1.0 };

/// What every round costs besides its messages.
const CROWDED_HOST_ROUND: f64 = 5.0;
const DEVICE_ROUND: f64 = 5.0;
const CROWDED_DEVICE_ROUND: f64 = 150.0;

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

/// The time of a round. `near` is the busiest rank's traffic inside its host. `far` is between hosts: the
/// messages of the busiest rank, and the bytes of the busiest host. The two overlap.
pub(super) fn round(fabric: Fabric, near: Flow, far: Flow) -> f64 {
    let meeting = match (fabric.device, fabric.crowded) {
        (false, false) => 0.0,
        (false, true) => CROWDED_HOST_ROUND,
        (true, false) => DEVICE_ROUND,
        (true, true) => CROWDED_DEVICE_ROUND,
    };
    let inside = match (fabric.shared_memory, fabric.device) {
        (false, _) => LOOPBACK,
        (true, false) => SHARED_MEMORY,
        (true, true) => DEVICE_MEMORY,
    };
    meeting + inside.time(near).max(NETWORK.time(far))
}

/// The charge on a call whose busiest rank needs links to `peers` others.
pub(super) fn links(peers: f64) -> f64 {
    (peers - FREE_PEERS).max(0.0) * PEER
}
