//! Events for a profiler: NCCL's eight kinds, for a Rust [`Profiler`] or an NCCL plugin.

mod net;
mod plugin;
mod session;
mod transfer;

use std::num::NonZeroUsize;
use std::ops::BitOr;
use std::sync::{Arc, Mutex};

use oxcl_core::settings::Config;
use oxcl_core::{Signature, lock};
use oxcl_nccl_sys::profiler::kind;

pub use self::net::{net_callback, net_parent};
pub use self::session::{Enqueuing, Grouping, Session, Span};
pub use self::transfer::TransferSpan;
use crate::dump::Id;

/// A profiler's own name for an event.
pub type Handle = NonZeroUsize;

/// A set of kinds of event.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Kinds(u8);

impl Kinds {
    /// [`Event::Group`]
    pub const GROUP: Self = Self(kind::GROUP);
    /// [`Event::Collective`]
    pub const COLLECTIVE: Self = Self(kind::COLL);
    /// [`Event::PointToPoint`]
    pub const POINT_TO_POINT: Self = Self(kind::P2P);
    /// [`Event::ProxyOp`]
    pub const PROXY_OP: Self = Self(kind::PROXY_OP);
    /// [`Event::ProxyStep`]
    pub const PROXY_STEP: Self = Self(kind::PROXY_STEP);
    /// [`Event::ProxyControl`]
    pub const PROXY_CONTROL: Self = Self(kind::PROXY_CTRL);
    /// [`Event::Kernel`]
    pub const KERNEL: Self = Self(kind::KERNEL_CH);
    /// [`Event::Net`]
    pub const NET: Self = Self(kind::NET_PLUGIN);
    /// Every kind.
    pub const ALL: Self = Self(u8::MAX);

    /// Whether events of the one kind `wanted` are due, for their own sake or as ancestors.
    fn call_for(self, wanted: Self) -> bool {
        let below_calls = Self::PROXY_OP | Self::PROXY_STEP | Self::NET | Self::KERNEL;
        let descendants = match wanted {
            Self::GROUP => Self::COLLECTIVE | Self::POINT_TO_POINT | below_calls,
            Self::COLLECTIVE | Self::POINT_TO_POINT => below_calls,
            Self::PROXY_OP => Self::PROXY_STEP | Self::NET,
            Self::PROXY_STEP => Self::NET,
            _ => wanted,
        };
        self.0 & (wanted | descendants).0 != 0
    }
}

impl BitOr for Kinds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Something that has started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A group of calls, or one call by itself.
    Group,
    /// A collective, in a group. On the host it stops when it ends, and on a GPU once it is queued.
    #[non_exhaustive]
    Collective {
        /// What was called, and how it is run.
        call: Signature,
        /// How many collectives of its kind came before it.
        number: u64,
        /// The address of its input.
        input: usize,
        /// The address of its output.
        output: usize,
        /// Threads per CUDA block; 0 on the host, or if another library chooses.
        threads: u32,
    },
    /// A send or a receive, in a group.
    #[non_exhaustive]
    PointToPoint {
        /// What was called. It has no number yet.
        call: Signature,
        /// The address of its buffer.
        buffer: usize,
    },
    /// What a call moves to or from one peer over a link.
    #[non_exhaustive]
    ProxyOp {
        /// 0 for a call's first 32 transfers, 1 for the next, and so on.
        channel: u8,
        /// The other rank.
        peer: usize,
        /// Its chunks.
        steps: u64,
        /// The size of the largest.
        chunk_bytes: usize,
        /// Whether the data goes to the peer.
        send: bool,
    },
    /// One chunk of such a transfer.
    #[non_exhaustive]
    ProxyStep {
        /// Its number, from 0.
        step: u64,
    },
    /// What the thread that drives transfers does. It has no parent, and its states say what.
    ProxyControl,
    /// A collective's kernels. It is told after they have finished.
    #[non_exhaustive]
    Kernel {
        /// When the GPU reached them, in nanoseconds on its clock.
        gpu_ns: u64,
    },
    /// An event that a net plugin defines, in a chunk.
    #[non_exhaustive]
    Net {
        /// The type and version of `data`.
        id: i64,
        /// The address of the net plugin's description, valid until [`Profiler::start`] returns.
        data: usize,
    },
}

impl Event {
    /// Its kind.
    pub fn kind(&self) -> Kinds {
        match self {
            Self::Group => Kinds::GROUP,
            Self::Collective { .. } => Kinds::COLLECTIVE,
            Self::PointToPoint { .. } => Kinds::POINT_TO_POINT,
            Self::ProxyOp { .. } => Kinds::PROXY_OP,
            Self::ProxyStep { .. } => Kinds::PROXY_STEP,
            Self::ProxyControl => Kinds::PROXY_CONTROL,
            Self::Kernel { .. } => Kinds::KERNEL,
            Self::Net { .. } => Kinds::NET,
        }
    }
}

/// What has become of an event. The names are NCCL's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// A transfer has come to its first chunk.
    InProgress,
    /// A chunk is due to be sent.
    SendGpuWait,
    /// It is offered to its link, which may have no room yet.
    SendPeerWait,
    /// The link has taken this many bytes.
    SendWait(usize),
    /// A chunk is awaited.
    RecvWait,
    /// This many bytes have arrived.
    RecvFlushWait(usize),
    /// They wait to be reduced or copied.
    RecvGpuWait,
    /// The thread for sends and receives has run out of work.
    Idle,
    /// It has work again.
    Active,
    /// A thread goes to sleep on its links.
    Sleep,
    /// It has woken.
    Wakeup,
    /// A thread takes up new transfers.
    Append,
    /// It has taken up this many.
    AppendEnd(usize),
    /// A net plugin has news, described at this address.
    NetUpdate(usize),
    /// The GPU finished the kernels at this time on its clock, in nanoseconds.
    KernelStop(u64),
}

/// The communicator that a profiler is made for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subject {
    /// Its id.
    pub id: Id,
    /// Its name.
    pub name: String,
    /// This rank.
    pub rank: usize,
    /// How many ranks it has.
    pub ranks: usize,
    /// How many hosts they are on.
    pub hosts: usize,
}

/// Hears the events of one communicator, and is dropped with it.
///
/// Its methods are called from the threads that do the work, several at a time, and must not call oxcl.
pub trait Profiler: Send + Sync {
    /// The kinds that it wants, which bring their ancestors with them. This is asked anew for each call.
    fn kinds(&self) -> Kinds {
        Kinds::ALL
    }

    /// An event has started. `None` passes over it and its descendants.
    fn start(&self, parent: Option<Handle>, event: &Event) -> Option<Handle>;

    /// It has come to a new state.
    fn state(&self, event: Handle, state: State) {
        _ = (event, state);
    }

    /// It has stopped.
    fn stop(&self, event: Handle);
}

type Factory = Arc<dyn Fn(&Subject) -> Option<Box<dyn Profiler>> + Send + Sync>;

static FACTORY: Mutex<Option<Factory>> = Mutex::new(None);

/// Has `make` give a profiler to each communicator that is made from now on.
///
/// One that it gives none gets the NCCL plugin, if there is one.
pub fn set_profiler(make: impl Fn(&Subject) -> Option<Box<dyn Profiler>> + Send + Sync + 'static) {
    *lock(&FACTORY) = Some(Arc::new(make));
}

/// The session of a new communicator, if anything wants to profile it.
pub fn attach(config: &Config, subject: &Subject) -> Option<Arc<Session>> {
    let factory = lock(&FACTORY).clone();
    factory.and_then(|make| make(subject)).or_else(|| plugin::attach(config, subject)).map(Session::new)
}
