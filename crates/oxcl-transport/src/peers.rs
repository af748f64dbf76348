//! A group of ranks that can open links to each other.

use std::collections::HashMap;
use std::sync::Arc;

use oxcl_core::settings::{self, Config};
use oxcl_core::{Error, Result, Transport};

use crate::card::digest;
use crate::pace::{Arrivals, Paces};
use crate::plugin::Fabric;
use crate::switchboard::{Line, Switchboard};
use crate::{Card, Connection, Doorbell, LinkError, Listener, MAX_PAYLOAD};

/// What a link is for. Two ranks have at most one link per lane and group, so one use never holds up another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// Collectives on host memory, on one channel.
    Collective(u8),
    /// Sends and receives.
    PointToPoint,
    /// Device data on its way between hosts, on one channel.
    DeviceData(u8),
    /// The set-up of device memory. Always a plain socket.
    DeviceControl,
    /// The watchdog. Always a plain socket.
    Watch,
    /// Where the watchdog calls again when its link ends, to tell a cut from a death. Each further call has
    /// the next number. Always a plain socket.
    WatchAgain(u8),
    /// One-sided calls, on one channel.
    Window(u8),
    /// The set-up of windows. Always a plain socket.
    WindowControl,
}

impl Lane {
    pub(crate) fn is_plain_socket(self) -> bool {
        matches!(self, Self::DeviceControl | Self::Watch | Self::WatchAgain(_) | Self::WindowControl)
    }

    fn code(self) -> u16 {
        match self {
            Self::Collective(channel) => u16::from(channel),
            Self::DeviceData(channel) => 0x100 | u16::from(channel),
            Self::PointToPoint => 0x200,
            Self::DeviceControl => 0x201,
            Self::Watch => 0x202,
            Self::WindowControl => 0x203,
            Self::Window(channel) => 0x400 | u16::from(channel),
            Self::WatchAgain(generation) => 0x300 | u16::from(generation),
        }
    }

    pub(crate) fn from_code(code: u16) -> Option<Self> {
        let numbered =
            [Self::Collective, Self::DeviceData, Self::WatchAgain, Self::Window].map(|lane| lane(code as u8));
        let single = [Self::PointToPoint, Self::DeviceControl, Self::Watch, Self::WindowControl];
        numbered.into_iter().chain(single).find(|lane| lane.code() == code)
    }
}

/// What all groups of one job share in this process.
struct Job {
    switchboard: Switchboard,
    /// The id of the group of all its ranks.
    id: u64,
    cards: Vec<Card>,
    transport: Option<Transport>,
    fabric: Option<Arc<Fabric>>,
    /// Whether the ranks under each kernel outnumber its cores.
    crowded: HashMap<u64, bool>,
}

/// The ranks of one communicator. Dropping the last clone refuses further links in this group.
#[derive(Clone)]
pub struct Peers(Arc<Group>);

struct Group {
    job: Arc<Job>,
    id: u64,
    rank: usize,
    /// Each rank's number in the job.
    members: Vec<u32>,
    ranks: HashMap<u32, usize>,
    shared_payload: Option<usize>,
    paces: Paces,
}

fn crowding(cards: &[Card]) -> HashMap<u64, bool> {
    let mut kernels: HashMap<u64, (usize, Vec<u64>, usize)> = HashMap::new();
    for card in cards {
        let (ranks, mask, quota) = kernels.entry(card.kernel).or_insert((0, Vec::new(), usize::MAX));
        *ranks += 1;
        mask.resize(mask.len().max(card.cores.mask.len()), 0);
        mask.iter_mut().zip(&card.cores.mask).for_each(|(all, own)| *all |= own);
        *quota = card.cores.quota.unwrap_or(usize::MAX).min(*quota);
    }
    let cores = |mask: &[u64]| mask.iter().map(|word| word.count_ones() as usize).sum::<usize>();
    kernels
        .into_iter()
        .map(|(kernel, (ranks, mask, quota))| (kernel, ranks > cores(&mask).min(quota)))
        .collect()
}

fn check_all_share_memory(cards: &[Card]) -> Result<()> {
    let (rank, lack) = if let Some(rank) = cards.iter().position(|card| card.sharing_host().is_none()) {
        (rank, format!("Linux, but rank {rank} is on another system"))
    } else if let Some(rank) = cards.iter().position(|card| card.host() != cards[0].host()) {
        (rank, format!("one host, but rank {rank} is not on rank 0's"))
    } else {
        return Ok(());
    };
    Err(Error::Startup { message: format!("OXCL_TRANSPORT=shm needs {lack}"), ranks: vec![rank] })
}

impl Peers {
    /// All ranks of a job, from their cards in rank order. `key` is what each link proves that it knows.
    pub fn new(
        listener: Listener,
        rank: usize,
        cards: Vec<Card>,
        key: [u8; 32],
        config: &Config,
    ) -> Result<Self> {
        let transport = config.get(&settings::TRANSPORT);
        if transport == Some(Transport::Shm) {
            check_all_share_memory(&cards)?;
        }
        let members = (0..cards.len() as u32).collect();
        let fabric = Fabric::agree(listener.plugin, rank, &cards, config)?.map(Arc::new);
        let switchboard = Switchboard::start(listener.sockets, rank as u32, key, fabric.clone())?;
        let id = digest([&b"group"[..], &key]);
        let job = Job { switchboard, id, crowded: crowding(&cards), cards, transport, fabric };
        Ok(Self::group(Arc::new(job), id, rank, members))
    }

    fn group(job: Arc<Job>, id: u64, rank: usize, members: Vec<u32>) -> Self {
        let mut hosts: HashMap<&str, usize> = HashMap::new();
        for host in members.iter().filter_map(|&member| job.cards[member as usize].sharing_host()) {
            *hosts.entry(host).or_default() += 1;
        }
        // A rank's links take the same memory in all, however many neighbours it has.
        let neighbours = hosts.into_values().max().unwrap_or(1) - 1;
        let shared_payload = (neighbours > 0 && matches!(job.transport, None | Some(Transport::Shm)))
            .then(|| 1 << ((1 << 20) / neighbours).clamp(8 << 10, 256 << 10).ilog2());
        let ranks = members.iter().copied().zip(0..).collect();
        Self(Arc::new(Group { job, id, rank, members, ranks, shared_payload, paces: Paces::default() }))
    }

    /// A new group of some of these ranks, in the order given; `None` if this rank is not among them.
    ///
    /// It takes no communication. Members that give the same `ranks` and `name` are in one group, and no
    /// name may be used twice for the same ranks.
    pub fn subgroup(&self, ranks: &[usize], name: &str) -> Option<Self> {
        let rank = ranks.iter().position(|&rank| rank == self.rank())?;
        let members: Vec<u32> = ranks.iter().map(|&rank| self.0.members[rank]).collect();
        let listed: Vec<u8> = members.iter().flat_map(|member| member.to_le_bytes()).collect();
        let id = digest([&self.0.id.to_le_bytes()[..], &ranks.len().to_le_bytes(), &listed, name.as_bytes()]);
        Some(Self::group(self.0.job.clone(), id, rank, members))
    }

    /// The same on all members, and different for every group.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The id of the group of all the job's ranks.
    pub fn job_id(&self) -> u64 {
        self.0.job.id
    }

    /// How many ranks the job started with.
    pub fn job_size(&self) -> usize {
        self.0.job.cards.len()
    }

    /// Whether [`Peers::subgroup`] made it, so that other members may not have made it yet.
    pub fn is_subgroup(&self) -> bool {
        self.0.id != self.0.job.id
    }

    /// This rank's number in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// How many ranks the group has.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.members.len()
    }

    /// The number that `rank` has in the whole job.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.0.members[rank] as usize
    }

    /// Where `rank` runs.
    pub fn card(&self, rank: usize) -> &Card {
        &self.0.job.cards[self.job_rank(rank)]
    }

    /// Whether any two ranks of the group exchange data through shared memory.
    pub fn uses_shared_memory(&self) -> bool {
        self.0.shared_payload.is_some()
    }

    /// Whether this rank and `peer` do.
    pub fn shares_memory_with(&self, peer: usize) -> bool {
        let own = self.card(self.rank()).sharing_host();
        self.uses_shared_memory() && own.is_some() && own == self.card(peer).sharing_host()
    }

    /// The longest message that every link in the group carries. All members get the same figure.
    pub fn max_payload(&self) -> usize {
        let between_hosts = self.0.job.fabric.as_ref().map_or(MAX_PAYLOAD, |fabric| fabric.max_payload());
        self.0.shared_payload.map_or(between_hosts, |shared| shared.min(between_hosts))
    }

    /// What carries data between this rank and `peer`.
    pub fn transport_to(&self, peer: usize) -> Transport {
        match &self.0.job.fabric {
            _ if self.shares_memory_with(peer) => Transport::Shm,
            Some(fabric) if fabric.carries(Lane::PointToPoint, self.0.members[peer]) => Transport::Plugin,
            _ => Transport::Tcp,
        }
    }

    /// Whether the job's net plugin, on every rank, leaves what it receives for a GPU in a bounce buffer.
    pub fn plugin_unpacks(&self) -> bool {
        self.0.job.fabric.as_ref().is_some_and(|fabric| fabric.unpacks())
    }

    /// Has the job's net plugin, if it has one, connect in this GPU's context. The first GPU stays.
    pub fn use_gpu(&self, gpu: &'static oxcl_cuda::Device) {
        self.0.job.fabric.iter().for_each(|fabric| fabric.use_gpu(Some(gpu)));
    }

    /// Whether `rank` runs where the job has more ranks than cores.
    pub fn is_crowded(&self, rank: usize) -> bool {
        self.0.job.crowded[&self.card(rank).kernel]
    }

    /// How fast the last large messages came in from each peer, over sockets.
    pub fn arrivals(&self) -> Vec<Arrivals> {
        self.0.paces.arrivals()
    }

    /// Takes charge of a lane. `doorbell` rings whenever a connection in it is made or fails.
    pub fn port(&self, lane: Lane, doorbell: Arc<Doorbell>) -> Port {
        let port = Port { peers: self.clone(), lane };
        self.0.job.switchboard.subscribe(port.line(), doorbell);
        port
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.job.switchboard.retire(self.id);
    }
}

/// Where the connections of one lane arrive, whichever side asked for them.
pub struct Port {
    peers: Peers,
    lane: Lane,
}

impl Port {
    fn line(&self) -> Line {
        Line { group: self.peers.id(), lane: self.lane.code() }
    }

    pub(crate) fn paces(&self) -> &Paces {
        &self.peers.0.paces
    }

    /// Asks for a connection to `peer`, unless one was made or asked for before.
    ///
    /// The peer's program takes no part: a thread of the library answers for it.
    pub fn request(&self, peer: usize) {
        let Group { job, members, rank, shared_payload, .. } = &*self.peers.0;
        let routes = self.peers.card(*rank).routes_to(self.peers.card(peer), job.transport);
        let buffer_bytes = shared_payload.filter(|_| !self.lane.is_plain_socket());
        job.fabric.iter().for_each(|fabric| fabric.use_gpu(None));
        job.switchboard.dial(self.line(), members[peer], routes, buffer_bytes);
    }

    /// The connections made, and the requests that failed, since the last call. Each peer appears once ever.
    pub fn arrivals(&self) -> Vec<(usize, Result<Connection, LinkError>)> {
        let arrivals = self.peers.0.job.switchboard.collect(self.line()).into_iter();
        arrivals.filter_map(|(member, outcome)| Some((*self.peers.0.ranks.get(&member)?, outcome))).collect()
    }
}
