//! Finds and starts the plugin that a rank's settings ask for, and picks its devices.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use oxcl_core::settings::{self, Config};
use oxcl_core::{Transport, lock};
use oxcl_nccl_sys::net::{self, Functions, Fused, Properties, unpack};
use oxcl_nccl_sys::plugin::{self, Kind, Plugin, Problem};
use serde::{Deserialize, Serialize};

/// A plugin must carry messages of at least this length.
const SHORTEST_LIMIT: usize = 16 << 10;
/// The networks inside NCCL. Naming one asks for no plugin.
const BUILT_IN: [&str; 2] = ["Socket", "IB"];

/// Calls a function of a [`Net`], and gives a `Result` whose error names it.
macro_rules! call {
    ($net:expr, $function:ident($($argument:expr),*)) => {
        match $net.functions.$function($($argument),*) {
            Some(status) => $net.plugin.check(stringify!($function), status),
            None => Err($net.plugin.failing(concat!("it has no ", stringify!($function)))),
        }
    };
}
pub(super) use call;

/// A plugin whose `init` has run, which happens once per process.
#[derive(Debug)]
pub(super) struct Net {
    pub plugin: Plugin,
    pub functions: Functions,
    pub name: String,
    /// The card of each device that it had at first, where it says.
    cards: Vec<Option<String>>,
    /// The virtual devices made so far, by their members.
    fused: Mutex<BTreeMap<Vec<c_int>, c_int>>,
    /// How many connections each device has, or is making.
    connections: Mutex<BTreeMap<c_int, usize>>,
    /// Held for each call about a request. NCCL makes those from one thread, so a plugin may share unlocked
    /// state, such as a completion queue, among its connections.
    pub turn: Mutex<()>,
}

/// One device of a plugin, real or fused.
#[derive(Debug, Clone, Copy)]
pub(super) struct Nic {
    pub net: &'static Net,
    pub number: c_int,
    pub takes_device_memory: bool,
    pub takes_dma_buf: bool,
    pub unpacks: bool,
    pub always_flushes: bool,
    /// The buffers of one receive.
    pub most_grouped: usize,
    most_connections: usize,
    longest: usize,
}

/// Some of the connections that a device allows, until the drop.
pub(super) struct Seats(Nic, usize);

impl Nic {
    pub fn reserve(self, count: usize) -> Result<Seats, plugin::Error> {
        let (mut connections, Self { number, most_connections: most, .. }) =
            (lock(&self.net.connections), self);
        let taken = connections.entry(number).or_default();
        if *taken + count > most {
            let how =
                format!("device {number} allows {most} connections (maxComms), and this rank needs more");
            return Err(self.net.plugin.failing(how));
        }
        *taken += count;
        Ok(Seats(self, count))
    }
}

impl Drop for Seats {
    fn drop(&mut self) {
        lock(&self.0.net.connections).entry(self.0.number).and_modify(|taken| *taken -= self.1);
    }
}

/// What a rank tells the others about its plugin.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(super) name: String,
    pub(super) longest: usize,
    pub(super) unpacks: bool,
}

/// The devices that this rank may use. There is at least one.
#[derive(Debug)]
pub(crate) struct Network(Vec<Nic>);

impl Net {
    fn start(plugin: Plugin) -> Result<&'static Self, plugin::Error> {
        type Started = Result<&'static Net, plugin::Error>;
        static STARTED: Mutex<BTreeMap<usize, Started>> = Mutex::new(BTreeMap::new());
        // SAFETY: the plugin was loaded for those versions.
        let (functions, table) = (unsafe { Functions::new(plugin.clone()) }, plugin.address().addr().get());
        let init = || {
            let (name, cards, fused, connections, turn) = Default::default();
            let mut net = Self { plugin, functions, name, cards, fused, connections, turn };
            let mut count = 0;
            // SAFETY: both callbacks have NCCL's types, and `count` is a valid place for the answer.
            unsafe {
                call!(net, init(plugin::logger(), oxcl_trace::profile::net_callback))?;
                call!(net, devices(&mut count))?;
            }
            if count < 1 {
                return Err(net.plugin.failing("it finds no device"));
            }
            for number in 0..count {
                // SAFETY: the path is null or a C string.
                let path = unsafe { plugin::text(net.properties(number)?.pci_path) };
                // The ports of one card differ at most in their PCI function, which follows the last dot.
                let card = |path: String| path.rsplit_once('.').map(|(card, _)| card.to_owned());
                net.cards.push(path.and_then(card));
            }
            net.name = net.plugin.name();
            Ok(&*Box::leak(Box::new(net)))
        };
        lock(&STARTED).entry(table).or_insert_with(init).clone()
    }

    fn properties(&self, number: c_int) -> Result<Properties, plugin::Error> {
        let mut properties = Properties::default();
        // SAFETY: it is a valid place for the answer.
        unsafe { call!(self, get_properties(number, &mut properties)) }.map(|()| properties)
    }

    /// The device made of `members`, which are at most four.
    fn nic(&'static self, members: &[c_int]) -> Result<Nic, plugin::Error> {
        let (mut fused, mut number) = (lock(&self.fused), members[0]);
        if let Some(&known) = fused.get(members) {
            number = known;
        } else if members.len() > 1 {
            let mut wanted = Fused { ndevs: members.len() as c_int, ..Fused::default() };
            wanted.devs[..members.len()].copy_from_slice(members);
            // SAFETY: both are valid for the call.
            unsafe { call!(self, make_v_device(&mut number, &mut wanted)) }?;
            fused.insert(members.to_vec(), number);
        }
        let has = self.properties(number)?;
        let refuse = |what: String| Err(self.plugin.failing(format_args!("device {number} {what}")));
        match (has.net_device_type, has.net_device_version) {
            (net::DEVICE_HOST, _) | (net::DEVICE_UNPACK, unpack::VERSION) => {}
            (kind, version) => return refuse(format!("asks for GPU offload {kind}, version {version}")),
        }
        if has.max_p2p_bytes < SHORTEST_LIMIT {
            return refuse(format!("carries {} bytes at most, not {SHORTEST_LIMIT}", has.max_p2p_bytes));
        }
        let takes_device_memory = has.ptr_support & net::PTR_CUDA != 0;
        Ok(Nic {
            net: self,
            number,
            takes_device_memory,
            takes_dma_buf: has.ptr_support & net::PTR_DMABUF != 0 && self.functions.has_reg_mr_dma_buf(),
            unpacks: takes_device_memory && has.net_device_type == net::DEVICE_UNPACK,
            always_flushes: has.force_flush != 0,
            most_grouped: has.max_recvs.max(1) as usize,
            most_connections: if has.max_comms > 0 { has.max_comms as usize } else { usize::MAX },
            longest: has.max_p2p_bytes,
        })
    }

    /// The one device made of `chosen`, or else one for each card.
    fn network(&'static self, chosen: &[u8]) -> Result<Network, plugin::Error> {
        if let Some(past) = chosen.iter().find(|&&number| usize::from(number) >= self.cards.len()) {
            let count = self.cards.len();
            return Err(self
                .plugin
                .failing(format_args!("OXCL_NET_DEVICES names device {past}, but it has {count}")));
        }
        if !chosen.is_empty() {
            return Ok(Network(vec![
                self.nic(&chosen.iter().map(|&number| number.into()).collect::<Vec<_>>())?,
            ]));
        }
        let mut groups: Vec<Vec<c_int>> = Vec::new();
        for (card, number) in self.cards.iter().zip(0..) {
            let fusible = card.is_some() && self.functions.has_make_v_device();
            let joins = |group: &&mut Vec<c_int>| {
                fusible && group.len() < net::MOST_FUSED && self.cards[group[0] as usize] == *card
            };
            match groups.iter_mut().find(joins) {
                Some(group) => group.push(number),
                None => groups.push(vec![number]),
            }
        }
        // A plugin may refuse to fuse, which nobody asked it to.
        let nic = |group: &Vec<c_int>| self.nic(group).or_else(|_| self.nic(&group[..1]));
        groups.iter().map(nic).collect::<Result<_, _>>().map(Network)
    }
}

/// Starts the net plugin that `config` chooses for a job on several hosts, and says in words what it offers.
pub fn describe_net_plugin(config: &Config) -> Result<Option<String>, String> {
    let describe = |Network(nics): Network| {
        let Nic { net, takes_device_memory, takes_dma_buf, unpacks, .. } = nics[0];
        let abilities = [
            (true, "host memory"),
            (takes_device_memory, "GPU memory"),
            (takes_dma_buf, "DMA-BUF"),
            (unpacks, "unpack"),
        ];
        let abilities: Vec<_> = abilities.into_iter().filter_map(|(has, what)| has.then_some(what)).collect();
        let (name, Plugin { path, version, .. }, abilities) = (&net.name, &net.plugin, abilities.join(", "));
        format!("{name} from {path}; devices: {}; {abilities}; interface v{version}", nics.len())
    };
    Network::choose(config, true).map(|network| network.map(describe))
}

impl Network {
    /// The first usable plugin that `config` allows. One that nothing asks for is tried only if `may_span_hosts`.
    /// The error says why there is none, though a setting asks for one.
    pub fn choose(config: &Config, may_span_hosts: bool) -> Result<Option<Self>, String> {
        let (list, wanted) = (config.get(&settings::NET_PLUGIN), config.get(&settings::NET));
        let is_wanted = |name: &str| wanted.as_ref().is_none_or(|wanted| wanted.eq_ignore_ascii_case(name));
        let built_in = wanted.is_some() && BUILT_IN.into_iter().any(is_wanted);
        let is_off = list.as_ref().is_some_and(|list| list.eq_ignore_ascii_case("none"));
        let required = match config.get(&settings::TRANSPORT) {
            Some(Transport::Plugin) => true,
            None if !built_in && !is_off => list.is_some() || wanted.is_some(),
            _ => return Ok(None),
        };
        if !required && !may_span_hosts {
            return Ok(None);
        }
        let names =
            list.as_ref().map_or(vec![None], |list| list.split(',').map(|name| Some(name.trim())).collect());
        let mut problems = Vec::new();
        for name in names.into_iter().filter(|_| !is_off) {
            let found = match Plugin::load(Kind::Net, name, &net::VERSIONS).and_then(Net::start) {
                Ok(net) if !is_wanted(&net.name) => {
                    let (path, wanted) = (&net.plugin.path, wanted.as_deref().unwrap_or_default());
                    problems.push(format!(
                        "NCCL_NET asks for {wanted}, but the net plugin {path} is {}",
                        net.name
                    ));
                    continue;
                }
                started => started.and_then(|net| net.network(&config.get(&settings::NET_DEVICES))),
            };
            match found {
                Ok(network) => return Ok(Some(network)),
                Err(plugin::Error { problem: Problem::Missing(_), .. }) if !required => return Ok(None),
                Err(error) => problems.push(error.to_string()),
            }
        }
        let reason = if is_off { "NCCL_NET_PLUGIN is none".to_owned() } else { problems.join("; ") };
        if required {
            return Err(reason);
        }
        oxcl_core::warn!("{reason}; going on without it");
        Ok(None)
    }

    pub fn offer(&self) -> Offer {
        Offer {
            name: self.0[0].net.name.clone(),
            longest: self.0.iter().map(|nic| nic.longest).fold(usize::MAX, usize::min),
            unpacks: self.0.iter().all(|nic| nic.unpacks),
        }
    }

    /// The device of the rank that has this place on its host.
    pub(super) fn nic(&self, place: usize) -> Nic {
        self.0[place % self.0.len()]
    }
}
