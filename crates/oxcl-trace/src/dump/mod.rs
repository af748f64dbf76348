//! What a process knows about its communicators at one moment, as it is stored.
//!
//! Every dump that was ever written must open. So fields are only ever added, each has a default, unknown ones
//! are skipped, and names are text. [`VERSION`] rises only if a field changes its meaning.
//!
//! Times are nanoseconds since 1970 on the writer's clock. Ranks are those of the communicator, unless a
//! field says that they are the job's.

mod call;
mod members;
mod table;

use std::collections::BTreeMap;
use std::fmt;

use oxcl_core::{Cause, Error, Result};
use serde::{Deserialize, Serialize};

pub use self::call::{Call, CallState, Shape};
pub use self::members::Members;
use crate::training::Training;

/// The version of the format that this release writes.
pub const VERSION: u32 = 1;

/// Declares a stored struct.
macro_rules! stored {
    ($($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* })*) => {$(
        #[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        $(#[$meta])*
        pub struct $name { $($fields)* }
    )*};
}
use stored;

/// Declares a stored enum, which reads any name that it does not know as `Unknown`.
macro_rules! stored_names {
    ($($(#[$meta:meta])* pub enum $name:ident { $($variants:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "kebab-case")]
        #[non_exhaustive]
        pub enum $name {
            $($variants)*
            /// Something that only a later release knows.
            #[default]
            #[serde(other)]
            Unknown,
        }
    )*};
}
use stored_names;

/// Names a job or a communicator, alike on all its ranks. It is stored as 16 hex digits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id(pub u64);

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for Id {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

stored_names! {
    /// Why a dump was taken.
    pub enum Reason {
        /// The program, another rank or a tool asked.
        Request,
        /// A communicator or a start-up failed, here or on another rank.
        Failure,
        /// A communicator was closed or dropped.
        Close,
        /// The process is exiting with communicators open.
        Exit,
        /// A call or a start-up has been waiting for long.
        Slow,
    }

    /// Where a communicator is in its life.
    pub enum Status {
        /// It takes calls.
        Alive,
        /// It has failed, and the program still holds it.
        Failed,
        /// It was closed or dropped. If it had failed, it still has its failure.
        Closed,
    }

    /// What a transfer waits for.
    pub enum Waiting {
        /// Nothing: it is moving, or its turn has not come.
        Nothing,
        /// Its link to open.
        Link,
        /// Its first message, or the matching send or receive.
        Peer,
        /// Its next chunk.
        Data,
        /// Room on its link.
        Room,
    }
}

stored! {
    /// One process.
    pub struct Dump {
        /// The version of the format.
        pub version: u32,
        /// The release of oxcl that wrote it.
        pub oxcl: String,
        /// Why it was taken.
        pub reason: Reason,
        /// The process's rank: the launcher's, or else the one that it first asked for.
        pub rank: usize,
        /// How many such ranks there are.
        pub world_size: usize,
        /// What the launcher's variables say about this run, alike on all its ranks; empty if nothing.
        pub launch: String,
        /// The host that the process counts as being on.
        pub host: String,
        /// The process's id.
        pub pid: u32,
        /// When it was taken.
        pub time: u64,
        /// When the process first used oxcl.
        pub started: u64,
        /// The training context.
        pub training: Training,
        /// The start-ups that are waiting, and those that failed.
        pub startups: Vec<Startup>,
        /// Memory that is registered with a window or a network.
        pub buffers: Vec<Buffer>,
        /// The puts, gets and waits for signals that have not finished.
        pub one_sided: Vec<OneSided>,
        /// The open communicators and the last closed ones, oldest first. A process that holds several ranks has
        /// one for each.
        pub communicators: Vec<Communicator>,
    }

    /// One rank's attempt to join a job.
    pub struct Startup {
        /// The rank, in the job.
        pub rank: usize,
        /// How many ranks it expects.
        pub world_size: usize,
        /// The name that the program gave.
        pub name: Option<String>,
        /// The host that the rank counts as being on.
        pub host: String,
        /// When it began.
        pub began: u64,
        /// Why it failed. It is still waiting if there is none.
        pub failure: Option<Failure>,
    }

    /// One rank's side of a communicator.
    pub struct Communicator {
        /// Its id.
        pub id: Id,
        /// The id of the communicator that its job started with.
        pub job: Id,
        /// The name that the program gave, or else how it was made.
        pub name: String,
        /// This rank.
        pub rank: usize,
        /// This rank's number in the job.
        pub job_rank: usize,
        /// How many ranks the job started with. If it is not [`Dump::world_size`], the job is a group that made
        /// its own start-up, as PyTorch's do, and its numbers are not the processes' ranks.
        pub job_size: usize,
        /// Each rank's number in the job.
        pub members: Members,
        /// Hosts by rank in the job: of all ranks if there are up to 64, and on rank 0. Otherwise of this rank, of
        /// those at distances 1, 2, 4, ..., and of those at fault.
        pub hosts: BTreeMap<usize, String>,
        /// Where it is in its life.
        pub status: Status,
        /// When it was made.
        pub created: u64,
        /// When it was closed.
        pub closed: Option<u64>,
        /// Why it failed.
        pub failure: Option<Failure>,
        /// The ranks that are known to have died, whether or not a call has needed them.
        pub dead: Vec<usize>,
        /// How many collectives have begun.
        pub begun: u64,
        /// The transfers of the calls that have been waiting for 20 ms, or were under way when they failed.
        pub transfers: Vec<Transfer>,
        /// The traffic with each peer that has had any.
        pub peers: Vec<Peer>,
        /// Statistics of all calls so far.
        pub statistics: Vec<Statistics>,
        /// The last slow calls.
        pub slow: Vec<SlowCall>,
        /// How fast large messages have come in and gone out over TCP.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub links: Vec<Link>,
        /// The last collectives, then those that are queued, in order.
        #[serde(with = "table")]
        pub collectives: Vec<Call>,
        /// The last sends and receives that ended, then those that are waiting.
        #[serde(with = "table")]
        pub point_to_point: Vec<Call>,
    }

    /// Why a communicator or a start-up failed.
    pub struct Failure {
        /// `dead`, `silent`, `late`, `mismatch`, `closed`, `aborted`, `broken` or `startup`.
        pub cause: String,
        /// The ranks at fault.
        pub ranks: Vec<usize>,
        /// The cause in words.
        pub message: String,
        /// When this rank first heard of trouble.
        pub time: u64,
        /// False while it is only this rank's suspicion.
        pub settled: bool,
        /// The call that failed on this rank, if one was under way.
        pub call: Option<Shape>,
        /// Its number.
        pub seq: Option<u64>,
        /// In a mismatch, who made which call, largest side first.
        pub sides: Vec<Side>,
    }

    /// The ranks that made one and the same call, in a mismatch.
    pub struct Side {
        /// The ranks.
        pub ranks: Vec<usize>,
        /// The call's number.
        pub seq: u64,
        /// The call.
        pub call: Shape,
    }

    /// What one call moves to or from one peer.
    pub struct Transfer {
        /// The call's kind.
        pub kind: String,
        /// The call's number.
        pub seq: u64,
        /// The other rank; none for a receive from any.
        pub peer: Option<usize>,
        /// Whether the data goes to the peer.
        pub send: bool,
        /// The tag of a send or receive.
        pub tag: Option<u32>,
        /// Its chunks in all.
        pub chunks: u64,
        /// Those that have passed.
        pub chunks_done: u64,
        /// Its bytes in all.
        pub bytes: u64,
        /// Those that have passed.
        pub bytes_done: u64,
        /// What it waits for.
        pub waiting: Waiting,
        /// Since when it has made no progress.
        pub since: u64,
    }

    /// All traffic with one peer through the `native` backend's links. Waits of a few microseconds are left out.
    pub struct Peer {
        /// The other rank.
        pub rank: usize,
        /// `shm`, `tcp` or `plugin`.
        pub transport: String,
        /// Payload sent to it.
        pub sent_bytes: u64,
        /// Chunks sent to it.
        pub sent_chunks: u64,
        /// Payload received from it.
        pub received_bytes: u64,
        /// Chunks received from it.
        pub received_chunks: u64,
        /// Time spent waiting for its first message in a call's first round: it came late.
        pub late_ns: u64,
        /// Time spent waiting for its later messages: it was held up, or the link was slow.
        pub stalled_ns: u64,
        /// Time spent waiting for room to send to it.
        pub blocked_ns: u64,
    }

    /// How the last large messages from one peer came in.
    pub struct Link {
        /// The other rank.
        pub peer: usize,
        /// How many messages were timed.
        pub messages: u64,
        /// Their bytes.
        pub bytes: u64,
        /// The time in which those arrived.
        pub nanos: u64,
        /// The other way: the usual time for one MiB to reach the peer, by the kernel's count; 0 if unknown.
        pub nanos_per_mib: u64,
    }

    /// All successful calls of one kind, in host or in device memory.
    pub struct Statistics {
        /// Their kind.
        pub kind: String,
        /// Whether they were on device memory.
        pub device: bool,
        /// How many there were.
        pub count: u64,
        /// Their sizes, added up.
        pub bytes: u64,
        /// How many were timed: all on the host, and a sample on the GPU. The times below are of these.
        pub timed: u64,
        /// Their times, added up.
        pub total_ns: u64,
        /// The shortest.
        pub min_ns: u64,
        /// The mean.
        pub mean_ns: u64,
        /// The longest.
        pub max_ns: u64,
        /// The median. Percentiles are within 7%.
        pub p50_ns: u64,
        /// The 90th percentile.
        pub p90_ns: u64,
        /// The 99th percentile.
        pub p99_ns: u64,
    }

    /// A call that took long.
    pub struct SlowCall {
        /// `slow`, `very-slow` or `outlier`.
        pub level: String,
        /// Its number.
        pub seq: u64,
        /// The call.
        pub call: Shape,
        /// When it ended.
        pub time: u64,
        /// How long it took.
        pub took_ns: u64,
        /// How long calls like it usually take, once that is known.
        pub usual_ns: Option<u64>,
        /// The rank that it waited for longest.
        pub awaited: Option<usize>,
        /// The training step.
        pub step: Option<u64>,
    }

    /// Memory that others may reach.
    pub struct Buffer {
        /// What it is registered with, such as `window 2` or a network's name.
        pub owner: String,
        /// The communicator that it belongs to, if it does to one.
        pub communicator: Option<Id>,
        /// This process's rank there.
        pub rank: Option<usize>,
        /// Where it starts.
        pub address: u64,
        /// Its length.
        pub bytes: u64,
        /// Whether it is device memory.
        pub device: bool,
    }

    /// A one-sided call that has not finished.
    pub struct OneSided {
        /// `put`, `get`, `signal` or `wait-signal`.
        pub kind: String,
        /// Its communicator.
        pub communicator: Id,
        /// This process's rank there.
        pub rank: usize,
        /// Its window, as [`Buffer::owner`] names it.
        pub window: String,
        /// The other rank, if there is one in particular.
        pub peer: Option<usize>,
        /// Its size.
        pub bytes: u64,
        /// When it began, if that is known.
        pub since: Option<u64>,
    }
}

impl Dump {
    /// Reads a dump of this or any earlier release, or of a later one with the same version of the format.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let dump = serde_json::from_slice::<Self>(json);
        let head = || serde_json::from_slice::<Head>(json).ok().map(|head| head.version);
        match (dump.as_ref().ok().map(|dump| dump.version).or_else(head), dump) {
            (Some(version), _) if version > VERSION => Err(Error::invalid(format!(
                "the dump has version {version} of the format, and this release reads up to {VERSION}"
            ))),
            (Some(0), Ok(_)) => Err(Error::invalid("this is not a dump: it has no version")),
            (_, dump) => dump.map_err(|error| Error::invalid(format!("the dump is damaged: {error}"))),
        }
    }

    /// The stored form.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("every map in a dump has text or numbers as keys")
    }
}

impl Communicator {
    /// The host of this rank.
    pub fn host(&self) -> &str {
        self.hosts.get(&self.job_rank).map_or("", String::as_str)
    }
}

impl Failure {
    /// `cause`, in a communicator of `ranks` ranks.
    #[doc(hidden)]
    pub fn new(cause: &Cause, ranks: usize, time: u64, settled: bool) -> Self {
        let mut sides = Vec::new();
        let name = match cause {
            Cause::Dead { .. } => "dead",
            Cause::Silent { .. } => "silent",
            Cause::Late { .. } => "late",
            Cause::Closed { .. } => "closed",
            Cause::Aborted { .. } => "aborted",
            Cause::Mismatch { sides: all } => {
                sides.extend(all.iter().map(|side| Side {
                    ranks: side.ranks.clone(),
                    seq: side.call.seq,
                    call: Shape::of(&side.call, ranks),
                }));
                "mismatch"
            }
            _ => "broken",
        };
        Self {
            call: None,
            seq: None,
            cause: name.to_owned(),
            ranks: cause.ranks(),
            message: cause.to_string(),
            time,
            settled,
            sides,
        }
    }
}
