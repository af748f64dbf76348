//! Where a rank listens, and what it tells the others about that.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use oxcl_core::settings::{self, Config};
use oxcl_core::{Error, Result, Transport};
use serde::{Deserialize, Serialize};

use crate::os::{self, Address, Cores, Socket};
use crate::plugin::{Network, Offer};

/// How to reach one rank, and where it runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Card {
    host: String,
    pub(crate) kernel: u64,
    network: u64,
    pub(crate) cores: Cores,
    /// Its local socket, if it can share memory.
    local_name: Option<u128>,
    port: u16,
    addresses: Vec<IpAddr>,
    pub(crate) net: Option<Offer>,
    /// Why it lacks the net plugin that its settings ask for. Only the cards show whether the job needs one.
    pub(crate) net_problem: Option<String>,
}

impl Card {
    /// Equal for the ranks that count as being on one host.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Equal for the ranks that can exchange data through shared memory. `None` if the rank's system has none.
    pub(crate) fn sharing_host(&self) -> Option<&str> {
        self.local_name.map(|_| self.host())
    }

    /// The TCP port that the rank listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The addresses that peers may call the rank at, best first.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// Whether the rank listens on loopback alone.
    pub fn is_on_loopback(&self) -> bool {
        self.addresses.iter().all(IpAddr::is_loopback)
    }

    /// Whether the two ranks have the same loopback, whichever hosts they count as being on.
    pub fn shares_network_with(&self, other: &Self) -> bool {
        self.network == other.network
    }

    /// The ways from this rank to `peer`, best first.
    pub(crate) fn routes_to(&self, peer: &Self, transport: Option<Transport>) -> Vec<Address> {
        let mut routes = Vec::new();
        if transport != Some(Transport::Tcp) && self.sharing_host() == peer.sharing_host() {
            routes.extend(peer.local_name.map(Address::Local));
        }
        if transport != Some(Transport::Shm) {
            // From another host, loopback and any address that this host has too would lead back here.
            let elsewhere = |ip: &&IpAddr| !ip.is_loopback() && !self.addresses.contains(ip);
            let mut addresses: Vec<_> = peer.addresses.iter().filter(elsewhere).copied().collect();
            if addresses.is_empty() {
                addresses.clone_from(&peer.addresses);
            }
            routes.extend(addresses.into_iter().map(|ip| Address::Tcp(SocketAddr::new(ip, peer.port))));
        }
        routes
    }
}

/// A rank's listening sockets. Connections queue there until [`Peers::new`](crate::Peers::new).
#[derive(Debug)]
pub struct Listener {
    pub(crate) sockets: Vec<Socket>,
    pub(crate) plugin: Option<Network>,
    card: Card,
}

impl Listener {
    /// Listens on loopback alone, or on all interfaces. `route_to_store` is the address that peers try first.
    pub fn bind(config: &Config, loopback_only: bool, route_to_store: Option<IpAddr>) -> Result<Self> {
        let refused = |error| Error::system("listen for peers", &error);
        let mut addresses = Vec::new();
        if !loopback_only || config.get(&settings::INTERFACES).is_some() {
            addresses = oxcl_store::own_addresses(config, route_to_store)?;
        }
        let loopback_only = loopback_only || addresses.iter().all(IpAddr::is_loopback);
        let choices: [IpAddr; 2] = match loopback_only {
            true => [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            false => [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
        };
        let listen = |ip| Ok((Socket::listen(&Address::Tcp(SocketAddr::new(ip, 0)))?, ip));
        let (tcp, bound) =
            listen(choices[0]).or_else(|_: std::io::Error| listen(choices[1])).map_err(refused)?;
        if loopback_only {
            addresses = vec![bound];
        } else if bound.is_ipv4() {
            addresses.retain(IpAddr::is_ipv4);
        }
        let local_name = os::HAS_SHARED_MEMORY.then(os::random).transpose()?.map(u128::from_ne_bytes);
        let local =
            local_name.map(|name| Socket::listen(&Address::Local(name))).transpose().map_err(refused)?;
        let chosen = Network::choose(config, !loopback_only || config.get(&settings::HOST_ID).is_some());
        let (net_problem, plugin) = (chosen.as_ref().err().cloned(), chosen.unwrap_or(None));
        let network = os::network_id();
        let card = Card {
            kernel: digest([os::kernel_id().as_bytes()]),
            network: digest([network.as_bytes()]),
            // Virtual machines restored from one snapshot have equal boot ids, so the name counts too.
            host: config.get(&settings::HOST_ID).unwrap_or_else(|| format!("{}/{network}", os::host_name())),
            cores: Cores::of_this_thread(),
            local_name,
            port: tcp.port().map_err(refused)?,
            addresses,
            net: plugin.as_ref().map(Network::offer),
            net_problem,
        };
        Ok(Self { sockets: local.into_iter().chain([tcp]).collect(), plugin, card })
    }

    /// What the other ranks need to know.
    pub fn card(&self) -> &Card {
        &self.card
    }
}

/// A hash that every rank and every build computes alike.
pub(crate) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    use sha2::Digest;
    let hash = parts.into_iter().fold(sha2::Sha256::new(), Digest::chain_update).finalize();
    u64::from_le_bytes(hash.as_chunks().0[0])
}
