//! How a rank joins its job.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxcl_core::settings::{self, Config, Hints};
use oxcl_core::{MAX_RANKS, Ranks};
use oxcl_store::{JoinRequest, Launch, Meeting, Store};
use oxcl_trace::startup::Joining;
use oxcl_transport::{Card, Doorbell, Listener, Peers, WIRE_VERSION};

use crate::{Backend, Communicator, Error, Result, Transport, UniqueId};

/// How long a rank whose own settings are wrong looks for the others, to tell them.
const COURTESY: Duration = Duration::from_secs(5);
/// The least time for joining, when finding the store has used up the timeout.
const LAST_CHANCE: Duration = Duration::from_secs(1);
/// Descriptors that a rank must have to spare when it joins, for its threads and first links.
const HEADROOM: usize = 12;

/// What a communicator keeps from the start of its job, and hands on to those made from it.
#[derive(Clone)]
pub(crate) struct Origin {
    /// The job's store, and a prefix for its keys there. A job of one rank has none.
    pub store: Option<(Arc<dyn Store>, String)>,
    pub local_rank: usize,
    pub first_seq: u64,
}

#[derive(Default)]
enum Place {
    #[default]
    Environment,
    Address(String),
    Id(UniqueId),
    Store(Arc<dyn Store>),
}

/// Makes a [`Communicator`]. Whatever it is not told, it takes from the environment.
///
/// ```
/// use oxcl::{Communicator, UniqueId};
///
/// // Two threads as the two ranks.
/// let id = UniqueId::generate_loopback()?;
/// let other = Communicator::builder().rank(1, 2).unique_id(id.clone()).start()?;
/// let first = Communicator::builder().rank(0, 2).unique_id(id).build()?;
/// assert_eq!((first.rank(), other.wait()?.rank()), (0, 1));
/// # Ok::<(), oxcl::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Builder {
    rank: Option<(usize, usize)>,
    local_rank: Option<usize>,
    device: Option<usize>,
    place: Place,
    name: Option<String>,
    loopback_only: bool,
    pub(crate) first_seq: u64,
    hints: Vec<(String, String)>,
}

/// A communicator that is being made on another thread.
#[derive(Debug)]
pub struct Connecting(JoinHandle<Result<Communicator>>);

impl Connecting {
    /// Whether [`Connecting::wait`] would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// Waits for all ranks to join, or for the timeout.
    pub fn wait(self) -> Result<Communicator> {
        // Only a caller's own store can have panicked.
        self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Builder {
    /// This rank's number, and how many there are.
    pub fn rank(self, rank: usize, world_size: usize) -> Self {
        Self { rank: Some((rank, world_size)), ..self }
    }

    /// This rank's place on its host. Its GPU is that number, modulo the number of GPUs.
    pub fn local_rank(self, local_rank: usize) -> Self {
        Self { local_rank: Some(local_rank), ..self }
    }

    /// Also [prepares](Communicator::prepare) the GPU with this number. All ranks name a GPU, or none does.
    pub fn device(self, gpu: usize) -> Self {
        Self { device: Some(gpu), ..self }
    }

    /// Meets the other ranks at `host:port`, where rank 0 serves the store.
    pub fn address(self, address: impl Into<String>) -> Self {
        Self { place: Place::Address(address.into()), ..self }
    }

    /// Meets the other ranks by an id that one process generated and handed to all.
    pub fn unique_id(self, id: UniqueId) -> Self {
        Self { place: Place::Id(id), ..self }
    }

    /// Meets the other ranks through the caller's store.
    pub fn store(self, store: Arc<dyn Store>) -> Self {
        Self { place: Place::Store(store), ..self }
    }

    /// Joins only ranks that give the same name, of up to 256 bytes.
    ///
    /// Communicators that meet in one place need names to be made at the same time. Without, all ranks must
    /// make them one after another, in the same order.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Listens on loopback alone. That is automatic where the store's address is known to be loopback.
    pub fn loopback_only(self) -> Self {
        Self { loopback_only: true, ..self }
    }

    /// Sets any setting for this communicator, by its hint key or variable name. It wins over the environment.
    pub fn hint(mut self, key: &str, value: &str) -> Self {
        self.hints.push((key.to_owned(), value.to_owned()));
        self
    }

    /// How long start-up, and each call, may wait for other ranks.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.hint(settings::TIMEOUT.spec.hint, &timeout.as_secs_f64().to_string())
    }

    /// The backend, in place of the automatic choice.
    pub fn backend(self, backend: Backend) -> Self {
        self.hint(settings::BACKEND.spec.hint, backend.name())
    }

    /// The transport, in place of the automatic choice.
    pub fn transport(self, transport: Transport) -> Self {
        self.hint(settings::TRANSPORT.spec.hint, transport.name())
    }

    /// Joins on another thread, so that one thread can bring up several ranks.
    pub fn start(self) -> Result<Connecting> {
        oxcl_core::spawn("oxcl-join", || self.build()).map(Connecting)
    }

    /// Waits for all ranks to join.
    pub fn build(self) -> Result<Communicator> {
        let mut joining = None;
        let comm = self.join(&mut joining);
        joining.into_iter().for_each(|joining| joining.end(comm.as_ref().err()));
        let comm = comm?;
        self.device.map_or(Ok(()), |gpu| comm.prepare(gpu)).map(|()| comm)
    }

    fn join(&self, joining: &mut Option<Joining>) -> Result<Communicator> {
        let started = Instant::now();
        let (config, refusal) = self.configure()?;
        oxcl_trace::log::configure(&config);
        let refusal = refusal.or_else(|| oxcl_cuda::Device::open(self.device?).err());
        let setup = crate::tuning::Setup::load(&config);
        let refusal = refusal.or(setup.as_ref().err().cloned());
        let launch = self.launch().map_err(|error| refusal.clone().unwrap_or(error))?;
        *joining = Some(crate::trace::begin_joining(&config, &launch));
        let refusal = refusal.or(oxcl_trace::files::configure(&config).err());
        let refusal = refusal.or_else(|| crate::serving::open(&config, &launch).err());
        let own_first = |error| refusal.clone().unwrap_or(error);
        let (rank, world_size) = (launch.rank, launch.world_size);
        let timeout = config.get(&settings::TIMEOUT);
        let timeout = if refusal.is_some() { timeout.min(COURTESY) } else { timeout };
        let meeting = (world_size > 1).then(|| self.meet(&launch, &config, timeout));
        let meeting = meeting.transpose().map_err(own_first)?;
        let listener = refusal.map_or_else(|| listen(&config, self.loopback_only, meeting.as_ref()), Err);
        let (listener, cards, key, store) = match meeting {
            Some(Meeting { store, loopback, .. }) => {
                let mut request = self.join_request(&launch, &config, &listener);
                let left = request.timeout.saturating_sub(started.elapsed());
                request.timeout = request.timeout.min(left.max(LAST_CHANCE));
                let roster = oxcl_store::join(&*store, &request);
                // What is wrong here says more than what the others made of it.
                let (listener, roster) = (listener?, roster.map_err(|error| launch.explain(error))?);
                let cards = roster.cards.iter().enumerate().map(|(rank, card)| read_card(rank, card));
                let cards = cards.collect::<Result<Vec<_>>>()?;
                if !loopback {
                    check_reach(&cards)?;
                }
                (listener, cards, roster.job_key, Some((store, roster.prefix)))
            }
            None => {
                let listener = listener?;
                let cards = vec![listener.card().clone()];
                (listener, cards, oxcl_transport::random()?, None)
            }
        };
        let place_on_host = || cards[..rank].iter().filter(|card| card.host() == cards[rank].host()).count();
        let local_rank = self.local_rank.or(launch.local_rank).unwrap_or_else(place_on_host);
        let peers = Peers::new(listener, rank, cards, key, &config)?;
        Communicator::new(peers, config, Origin { store, local_rank, first_seq: self.first_seq })?
            .tuned(setup?)
    }

    /// The settings, and the first that was refused. That one has its default, so that the others can be told.
    fn configure(&self) -> Result<(Config, Option<Error>)> {
        let (mut hints, mut refusal) = (Hints::default(), None);
        // Joining refuses a name that is too long.
        _ = self.name.as_ref().map(|name| hints.set(settings::NAME.spec.hint, name));
        for (key, value) in &self.hints {
            refusal = refusal.or(hints.set(key, value).err());
        }
        loop {
            let error = match Config::capture(&hints) {
                Ok(config) => return Ok((config, refusal)),
                Err(error) => error,
            };
            let Error::Setting { name, .. } = &error else { return Err(error) };
            let spec = settings::all().find(|spec| spec.variables.contains(&name.as_str()));
            match spec {
                Some(spec) if hints.get(spec.hint)?.is_none() => hints.set(spec.hint, spec.default)?,
                _ => return Err(error),
            }
            refusal.get_or_insert(error);
        }
    }

    fn launch(&self) -> Result<Launch> {
        let mut launch = match (self.rank, &self.place) {
            (None, _) | (Some((_, 2..)), Place::Environment) => Launch::from_env()?,
            (Some(_), _) => Launch::default(),
        };
        (launch.rank, launch.world_size) = self.rank.unwrap_or((launch.rank, launch.world_size));
        let (rank, world_size) = (launch.rank, launch.world_size);
        if rank >= world_size {
            return Err(Error::invalid(format!(
                "rank {rank} is out of range: the world size is {world_size}"
            )));
        }
        if world_size > MAX_RANKS {
            return Err(Error::invalid(format!(
                "a world size of {world_size} is past the limit of {MAX_RANKS}"
            )));
        }
        match &self.place {
            Place::Address(address) => {
                Ok(Launch { local_rank: launch.local_rank, ..Launch::new(rank, world_size, address)? })
            }
            _ => Ok(launch),
        }
    }

    fn join_request(&self, launch: &Launch, config: &Config, listener: &Result<Listener>) -> JoinRequest {
        let card = listener.as_ref().map_err(Error::to_string);
        let card =
            card.and_then(|listener| postcard::to_stdvec(listener.card()).map_err(|error| error.to_string()));
        // Schedules and their choice may change in any release, so the ranks must run the same one.
        let version = format!("{} (protocol {WIRE_VERSION})", crate::VERSION);
        let shared = config.shared().map(|(name, value, text)| (name.to_owned(), value, text.to_owned()));
        JoinRequest {
            rank: launch.rank,
            world_size: launch.world_size,
            card,
            agreed: [("the version of oxcl".to_owned(), version.clone(), version)]
                .into_iter()
                .chain(shared)
                .collect(),
            secret: config.get(&settings::SECRET),
            timeout: config.get(&settings::TIMEOUT),
            name: self.name.clone(),
            // At an address or a store that the program names, it may well bring in other ranks later.
            fixed_ranks: match self.place {
                Place::Environment => self.rank.is_none() && !launch.store_is_external,
                Place::Id(_) => true,
                Place::Address(_) | Place::Store(_) => false,
            },
        }
    }

    fn meet(&self, launch: &Launch, config: &Config, timeout: Duration) -> Result<Meeting> {
        match &self.place {
            Place::Environment | Place::Address(_) => {
                launch.open_store(config.get(&settings::SECRET).as_deref(), timeout)
            }
            Place::Id(id) => id.open_store(timeout),
            Place::Store(store) => Ok(Meeting { store: store.clone(), loopback: false, local_ip: None }),
        }
    }
}

/// The hints are left out, since one may be the secret.
impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").field("rank", &self.rank).field("name", &self.name).finish_non_exhaustive()
    }
}

/// Everything that can go wrong on this rank alone, so that the others can be told in time.
fn listen(config: &Config, loopback_only: bool, meeting: Option<&Meeting>) -> Result<Listener> {
    config.get(&settings::BACKEND).map(|backend| crate::backend::probe(backend, config)).transpose()?;
    let loopback_only = loopback_only || meeting.is_none_or(|meeting| meeting.loopback);
    let listener = Listener::bind(config, loopback_only, meeting.and_then(|meeting| meeting.local_ip))?;
    drop((0..HEADROOM).map(|_| Doorbell::new()).collect::<Result<Vec<_>>>()?);
    Ok(listener)
}

/// Refuses a group in which some ranks could never call others.
fn check_reach(cards: &[Card]) -> Result<()> {
    let ranks: Vec<_> = (0..cards.len()).filter(|&rank| cards[rank].is_on_loopback()).collect();
    if ranks.is_empty() || cards.iter().all(|card| card.shares_network_with(&cards[0])) {
        return Ok(());
    }
    let message = format!(
        "the job spans hosts, but only loopback leads to {}: check OXCL_SOCKET_IFNAME, NCCL_SOCKET_IFNAME and \
         GLOO_SOCKET_IFNAME there",
        Ranks(&ranks)
    );
    Err(Error::Startup { message, ranks })
}

fn read_card(rank: usize, bytes: &[u8]) -> Result<Card> {
    let message = || format!("rank {rank} sent an address that cannot be read");
    postcard::from_bytes(bytes).map_err(|_| Error::Startup { message: message(), ranks: vec![rank] })
}
