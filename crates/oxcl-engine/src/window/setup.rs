//! Making a window: this rank's memory, what the ranks tell each other of theirs, and mapping the neighbours'.

use std::any::Any;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use oxcl_core::fd::{AsFd, OwnedFd};
use oxcl_core::fork::Maker;
use oxcl_core::{Cause, Error, Result, settings};
use oxcl_cuda::{Device, OwnedStream, Shareable, Stream};
use oxcl_transport::{Doorbell, HAS_SHARED_MEMORY, Lane, LinkError, Mapping};

use super::line::Lines;
use super::part::{Data, Part};
use super::signals::Signals;
use super::{Listing, Peer, Shared, Window, server};
use crate::Context;
use crate::device::catch_up;
use crate::handover::Handover;
use crate::wait::Patience;

/// How long a drop waits for the driver to take our memory back. It may be held up by other streams.
const TEARDOWN: Duration = Duration::from_secs(2);

/// What this rank's part is made of.
pub enum Memory {
    /// Zeroed memory of the library's, on the host or on a GPU.
    Allocated(Option<&'static Device>),
    /// The caller's.
    Given {
        /// Its first byte.
        data: *mut u8,
        /// For device memory, the stream that may still be writing it.
        stream: Option<Stream>,
        /// What keeps it alive.
        owner: Box<dyn Any + Send>,
    },
}

/// What a rank tells all others of its part.
pub type Description = [u64; 5];

/// The same, unpacked.
#[derive(Clone, Copy)]
struct Offer {
    bytes: usize,
    slots: usize,
    /// Whether neighbours get its mapping, and whether a descriptor for device memory follows.
    mappable: bool,
    exported: Option<(usize, [u8; 16])>,
}

impl Offer {
    fn encode(self) -> Description {
        let (len, gpu) = self.exported.unwrap_or_default();
        let (gpu, fields) = (u128::from_le_bytes(gpu), (self.slots as u64) << 1 | u64::from(self.mappable));
        [self.bytes as u64, fields, len as u64, gpu as u64, (gpu >> 64) as u64]
    }

    fn decode([bytes, fields, len, low, high]: Description) -> Option<Self> {
        let gpu = (u128::from(high) << 64 | u128::from(low)).to_le_bytes();
        let (slots, exported) = ((fields >> 1) as usize, (len > 0).then_some((len as usize, gpu)));
        let sane = slots <= settings::MOST_SLOTS && bytes <= isize::MAX as u64 && (len == 0 || len >= bytes);
        sane.then_some(Self { bytes: bytes as usize, slots, mappable: fields & 1 == 1, exported })
    }
}

/// Mappings of device memory. Releasing them may wait for streams that wait for a peer, so a thread does it.
#[derive(Default)]
pub(super) struct DeviceMemory(Vec<Shareable>);

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            let (memory, (alive, freed)) = (std::mem::take(&mut self.0), mpsc::channel::<()>());
            _ = oxcl_core::spawn("oxcl-gpu-free", move || drop((memory, alive)));
            // Otherwise the process might exit while that thread is inside the driver.
            _ = freed.recv_timeout(TEARDOWN);
        }
    }
}

/// This rank's part, before any other rank knows of it.
pub struct Prepared {
    part: Part,
    offer: Offer,
    /// What neighbours need to map it.
    files: Vec<OwnedFd>,
    stream: Option<Stream>,
    owner: Option<Box<dyn Any + Send>>,
    device_memory: DeviceMemory,
}

impl Prepared {
    /// Gets the memory. It takes no communication.
    ///
    /// # Safety
    /// Given memory is `bytes` bytes that only the window uses, for as long as its owner lives.
    pub unsafe fn new(context: &Context, memory: Memory, bytes: usize, slots: usize) -> Result<Self> {
        if bytes > isize::MAX as usize / 2 {
            return Err(Error::invalid(format!("{bytes} bytes are more than any memory holds")));
        }
        let (ranks, on_host) = (context.peers.size(), matches!(memory, Memory::Allocated(None)));
        let len = Signals::bytes(ranks, slots) + if on_host { bytes } else { 0 };
        let (mapping, files) = match HAS_SHARED_MEMORY {
            true => Mapping::create(len).map(|(mapping, file)| (mapping, vec![file]))?,
            false => (Mapping::private(len)?, Vec::new()),
        };
        // SAFETY: the mapping was just made that large.
        let signals = unsafe { Signals::new(mapping, ranks, slots) };
        let mut made = Self {
            part: Part { data: Data::Host(signals.end()), signals },
            offer: Offer { bytes, slots, mappable: on_host, exported: None },
            files,
            stream: None,
            owner: None,
            device_memory: DeviceMemory::default(),
        };
        match memory {
            Memory::Allocated(None) => {}
            Memory::Allocated(Some(device)) => made.allocate_on(device)?,
            Memory::Given { data, stream, owner } => {
                let on_device = |stream: Stream| Data::Device(stream.device(), data as u64);
                (made.part.data, made.stream) = (stream.map_or(Data::Host(data), on_device), stream);
                made.owner = Some(owner);
            }
        }
        Ok(made)
    }

    fn allocate_on(&mut self, device: &'static Device) -> Result<()> {
        self.device_memory.0.push(Shareable::new(device, self.offer.bytes)?);
        let (memory, stream) = (&self.device_memory.0[0], OwnedStream::urgent(device)?);
        // SAFETY: the range is in `memory`, which nothing else uses yet.
        unsafe { stream.zero(memory.address(), self.offer.bytes) }.and_then(|()| stream.synchronize())?;
        self.part.data = Data::Device(device, memory.address());
        if device.can_share() {
            self.files.push(memory.export()?);
            (self.offer.mappable, self.offer.exported) = (true, Some((memory.bytes(), device.uuid())));
        }
        Ok(())
    }

    /// Maps a neighbour's part, unless it is on a GPU that ours cannot reach.
    fn map(&mut self, offer: Offer, files: &[OwnedFd], ranks: usize) -> Result<Option<Part>> {
        let data = match (offer.exported, self.part.data.device()) {
            (None, _) => None,
            (Some((len, gpu)), Some(device)) if device.can_share() && device.can_read(gpu) => {
                let memory = Shareable::import(device, files[1].as_fd(), len)?;
                let data = Data::Device(device, memory.address());
                self.device_memory.0.push(memory);
                Some(data)
            }
            _ => return Ok(None),
        };
        let len = Signals::bytes(ranks, offer.slots) + if data.is_none() { offer.bytes } else { 0 };
        // SAFETY: `open` checks that the mapping is that large, and that it cannot shrink.
        let signals = unsafe { Signals::new(Mapping::open(&files[0], len)?, ranks, offer.slots) };
        Ok(Some(Part { data: data.unwrap_or(Data::Host(signals.end())), signals }))
    }

    /// Makes the window, inside collective `number`. `share` gives all ranks' words, in rank order.
    pub fn connect(
        mut self,
        context: &Arc<Context>,
        number: u64,
        patience: Patience,
        mut share: impl FnMut(Description) -> Result<Vec<Description>, Cause>,
    ) -> Result<Window, Cause> {
        let (rank, ranks) = (context.rank(), context.peers.size());
        let own_fault = |error| Cause::broken(rank, error);
        self.stream.into_iter().try_for_each(|stream| catch_up(context, stream, &patience))?;
        let nonsense = |peer| LinkError::Malformed("an impossible size for its window").blame(rank, peer);
        let offers = share(self.offer.encode())?.into_iter().enumerate();
        let offers: Vec<_> = offers
            .map(|(peer, words)| Offer::decode(words).ok_or_else(|| nonsense(peer)))
            .collect::<Result<_, _>>()?;

        let everyone: Vec<_> = (0..ranks).collect();
        let group = context.peers.subgroup(&everyone, &format!("window {number}")).expect("this rank is one");
        let peer = |offer: &Offer| Peer { bytes: offer.bytes, slots: offer.slots, ..Peer::default() };
        let mut peers: Vec<_> = offers.iter().map(peer).collect();
        let handover = Handover { context, patience };
        let is_neighbour = |&peer: &usize| {
            peer != rank && group.shares_memory_with(peer) && (offers[peer].mappable || self.offer.mappable)
        };
        let port = group.port(Lane::WindowControl, Arc::new(Doorbell::new().map_err(own_fault)?));
        let mut sockets = handover.open(&port, (0..ranks).filter(is_neighbour).collect())?;
        sockets.retain(|(_, socket)| socket.is_local());
        for (peer, socket) in sockets.iter().filter(|_| self.offer.mappable) {
            self.files.iter().try_for_each(|file| handover.give(*peer, socket, 0, Some(file.as_fd())))?;
        }
        for (peer, socket) in sockets.iter().filter(|(peer, _)| offers[*peer].mappable) {
            let files = 1 + usize::from(offers[*peer].exported.is_some());
            let take = |_| handover.expect(*peer, handover.take(*peer, socket)?.1);
            let files: Vec<_> = (0..files).map(take).collect::<Result<_, _>>()?;
            peers[*peer].part = self.map(offers[*peer], &files, ranks).map_err(own_fault)?;
        }

        peers[rank].part = Some(self.part);
        let shared = Arc::new(Shared {
            context: context.clone(),
            number,
            rank,
            crowded: context.peers.is_crowded(rank),
            peers,
            lines: Lines::new(&group).map_err(own_fault)?,
            tracks: Default::default(),
            unfinished: Mutex::default(),
            stopping: Default::default(),
            owner: Mutex::new(self.owner),
            _device_memory: self.device_memory,
        });
        let served = shared.clone();
        let server = (ranks > 1).then(|| oxcl_core::spawn("oxcl-window", || server::run(served)));
        context.windows.add(number, Arc::downgrade(&shared));
        let listing = Arc::new(Listing(Mutex::new(Arc::downgrade(&shared))));
        oxcl_trace::mapper::list(&listing);
        let window = Window {
            shared,
            listing,
            maker: Maker::this_process(),
            server: server.transpose().map_err(own_fault)?,
        };
        // No rank leaves before all have mapped its memory, so that it may exit right after its first call.
        share(Description::default()).map(|_| window)
    }
}
