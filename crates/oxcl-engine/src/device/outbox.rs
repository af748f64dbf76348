//! The memory through which ranks on one host exchange device data, and how they hand it to each other.
//!
//! A rank writes only its own outbox, and the flags that it has on its peers' pages. An outbox holds a word
//! of poison, two envelopes per peer, a list of messages per half, and the two halves, which are used in turn.

use oxcl_core::Cause;
use oxcl_core::fd::{AsFd, BorrowedFd, OwnedFd};
use oxcl_core::settings::{self, DevicePath};
use oxcl_cuda::{OwnedStream, Shareable};
use oxcl_transport::{Lane, LinkError, Port, Socket};

use super::words::Words;
use super::{Sites, Timeline, own_fault};
use crate::handover::Handover;
use crate::wait::Patience;

/// Host memory is the scarcer kind, and the bus is slow enough to hide more meetings.
const PINNED_HALF: usize = 2 << 20;

const _: () = assert!(128 + oxcl_cuda::Call::NOTEPAD <= 64 * 8);

/// Where things lie in an outbox. All ranks derive the same.
#[derive(Debug, Clone, Copy)]
pub(super) struct Shape {
    ranks: usize,
    /// Bytes in each half.
    pub half: usize,
    /// Bytes of scratch space.
    pub scratch: usize,
}

impl Shape {
    fn new(ranks: usize, memory: usize, some_use_pinned: bool) -> Self {
        // One rank sends nothing, and sets nothing aside.
        let fifth = if ranks == 1 { 0 } else { (memory / 5) & !0xFF };
        Self {
            ranks,
            half: (2 * fifth).min(if some_use_pinned { PINNED_HALF } else { usize::MAX }),
            scratch: fifth,
        }
    }

    /// The most messages in one round.
    pub fn messages(&self) -> usize {
        1024 + self.ranks * self.ranks
    }

    /// The first word of the envelope of the `post`th post to `peer`.
    pub fn envelope(&self, peer: usize, post: u64) -> usize {
        64 + 8 * peer + 4 * (post % 2) as usize
    }

    /// The first word of a half's list of messages.
    pub fn list(&self, half: usize) -> usize {
        self.envelope(self.ranks, 0) + half * self.messages()
    }

    /// The first byte of a half.
    pub fn data(&self, half: usize) -> usize {
        (8 * self.list(2)).next_multiple_of(4096) + half * self.half
    }

    pub fn bytes(&self) -> usize {
        self.data(2)
    }
}

/// A rank's page of flags. Each counts posts between that rank and one peer, and only that peer raises it.
#[derive(Clone)]
pub(super) struct Flags(pub Words);

impl Flags {
    /// How many posts `peer` has made for this page's rank.
    pub fn posted(peer: usize) -> usize {
        2 * peer
    }

    /// How many posts of this page's rank `peer` has finished reading.
    pub fn taken(peer: usize) -> usize {
        2 * peer + 1
    }
}

/// What a rank has of one peer.
pub(super) struct Neighbour {
    pub flags: Flags,
    /// The peer's outbox that we read.
    pub outbox: u64,
    /// Which of our outboxes the peer reads: 0 on the device, 1 in host memory.
    pub reads: usize,
}

/// Everything that the ranks have handed each other.
pub(super) struct Mesh {
    pub shape: Shape,
    /// Our outboxes: on the device, and in host memory. One that no peer reads is 0.
    pub outboxes: [u64; 2],
    pub scratch: u64,
    /// The kernels' own memory, in the gap before the envelopes of the outbox on the device.
    pub notepad: u64,
    /// By rank, this one included.
    pub neighbours: Vec<Neighbour>,
}

/// A socket to every other rank, over which they swap single bytes and descriptors.
struct Exchange<'a> {
    handover: Handover<'a>,
    sockets: Vec<(usize, Socket)>,
}

impl<'a> Exchange<'a> {
    fn open(handover: Handover<'a>, port: &Port) -> Result<Self, Cause> {
        let (rank, ranks) = (handover.context.rank(), handover.context.peers.size());
        let sockets = handover.open(port, (0..ranks).filter(|&peer| peer != rank).collect())?;
        if let Some(&(peer, _)) = sockets.iter().find(|(_, socket)| !socket.is_local()) {
            let why = "it counts as being on this host, but only TCP leads there; check OXCL_HOST_ID";
            return Err(LinkError::Unreachable(why.to_owned()).blame(rank, peer));
        }
        Ok(Self { handover, sockets })
    }

    /// Sends each peer what `give` says, and passes what each has sent to `take`.
    fn swap<'f>(
        &self,
        give: impl Fn(usize) -> (u8, Option<BorrowedFd<'f>>),
        mut take: impl FnMut(usize, u8, Option<OwnedFd>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        for (peer, socket) in &self.sockets {
            let (byte, file) = give(*peer);
            self.handover.give(*peer, socket, byte, file)?;
        }
        for (peer, socket) in &self.sockets {
            let (byte, file) = self.handover.take(*peer, socket)?;
            take(*peer, byte, file)?;
        }
        Ok(())
    }
}

impl Mesh {
    /// Makes this rank's memory and maps every peer's. All ranks call it together.
    pub fn connect(
        Sites { all: sites, .. }: &Sites,
        timeline: &Timeline,
        patience: Patience,
    ) -> Result<Self, Cause> {
        let (context, device) = (timeline.context(), timeline.device());
        let (rank, ranks, own_fault) = (context.rank(), sites.len(), own_fault(context));
        let port = context.peers.port(Lane::DeviceControl, context.doorbell().map_err(own_fault)?);
        let handover = Handover { context, patience };
        let exchange = Exchange::open(handover, &port)?;

        // A pair uses device memory if each can read the other's.
        let allowed =
            context.config.get(&settings::DEVICE_PATH) != Some(DevicePath::Pinned) && device.can_share();
        let reaches: Vec<_> = sites.iter().map(|site| allowed && device.can_read(site.gpu)).collect();
        let reaches_all = reaches.iter().all(|&reaches| reaches);
        let (mut direct, mut all_direct) = (reaches.clone(), reaches_all);
        let (flags, flags_file) = Words::create(timeline, 16 * ranks).map_err(own_fault)?;
        let mut pages = vec![flags; ranks];
        exchange.swap(
            |peer| (u8::from(reaches[peer]) | u8::from(reaches_all) << 1, Some(flags_file.as_fd())),
            |peer, byte, file| {
                direct[peer] &= byte & 1 != 0;
                all_direct &= byte & 2 != 0;
                pages[peer] =
                    Words::open(timeline, handover.expect(peer, file)?, 16 * ranks).map_err(own_fault)?;
                Ok(())
            },
        )?;

        // Scratch space follows the outbox, so that the driver rounds up only once.
        let shape = Shape::new(ranks, context.config.get(&settings::DEVICE_MEMORY), !all_direct);
        let memory = Shareable::new(device, shape.bytes() + shape.scratch).map_err(own_fault)?;
        let zero = |stream: OwnedStream| {
            // SAFETY: the range is in `memory`, which nothing else uses yet.
            unsafe { stream.zero(memory.address(), shape.data(0)) }.and_then(|()| stream.synchronize())
        };
        OwnedStream::new(device).and_then(zero).map_err(own_fault)?;
        let some_peer = |wanted: bool| (0..ranks).any(|peer| peer != rank && direct[peer] == wanted);
        let exported = some_peer(true).then(|| memory.export()).transpose().map_err(own_fault)?;
        let pinned = some_peer(false)
            .then(|| Words::create(timeline, shape.bytes()))
            .transpose()
            .map_err(own_fault)?;
        let (address, len) = (memory.address(), memory.bytes());
        timeline.keep(memory);

        let files = [exported.as_ref(), pinned.as_ref().map(|(_, file)| file)];
        let neighbour = |(page, &direct): (Words, &bool)| Neighbour {
            flags: Flags(page),
            outbox: 0,
            reads: usize::from(!direct),
        };
        let mut neighbours: Vec<_> = pages.into_iter().zip(&direct).map(neighbour).collect();
        exchange.swap(
            |peer| (0, files[usize::from(!direct[peer])].map(AsFd::as_fd)),
            |peer, _, file| {
                let file = handover.expect(peer, file)?;
                neighbours[peer].outbox = if direct[peer] {
                    let theirs = Shareable::import(device, file.as_fd(), len).map_err(own_fault)?;
                    let address = theirs.address();
                    timeline.keep(theirs);
                    address
                } else {
                    Words::open(timeline, file, shape.bytes()).map_err(own_fault)?.address(0)
                };
                Ok(())
            },
        )?;
        // No rank leaves before all have mapped its memory, so that it may exit right after its first call.
        exchange.swap(|_| (0, None), |_, _, _| Ok(()))?;
        let outboxes = [exported.map_or(0, |_| address), pinned.map_or(0, |(words, _)| words.address(0))];
        Ok(Self {
            shape,
            outboxes,
            scratch: address + shape.bytes() as u64,
            notepad: address + 128,
            neighbours,
        })
    }
}
