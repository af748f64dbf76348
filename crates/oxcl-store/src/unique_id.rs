//! A 128-byte id that one process makes and passes to the ranks by its own means, as with NCCL.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use oxcl_core::settings::{Config, Hints};
use oxcl_core::{Error, Result};
use sha2::{Digest, Sha256};

use crate::auth::{self, Nonce};
use crate::join::this_process;
use crate::{Meeting, ServerOptions, StoreOptions, StoreServer, TcpStore, net, own_addresses};

const MAGIC: &[u8; 6] = b"oxcl\0\x01";
const MAX_ADDRESSES: usize = 5;
/// The magic, the port, the process, the token and the addresses. A checksum fills the rest.
const BODY: usize = 6 + 2 + 8 + 16 + 16 * MAX_ADDRESSES;

/// How to reach a store that serves one group, and the token that lets a rank in. Treat it as a secret.
#[derive(Clone, PartialEq, Eq)]
pub struct UniqueId {
    port: u16,
    process: u64,
    token: Nonce,
    addresses: Vec<IpAddr>,
}

impl UniqueId {
    /// The size of an id in bytes.
    pub const BYTES: usize = 128;

    /// Starts a store in this process, on all interfaces. The process need not be a rank, but must live until
    /// the group has formed. The store stops once it has been opened and everyone has dropped it.
    ///
    /// The id holds addresses of the interfaces that `NCCL_SOCKET_IFNAME` and its synonyms allow.
    pub fn generate() -> Result<Self> {
        let mut addresses = own_addresses(&Config::capture(&Hints::default())?, None)?;
        addresses.retain(|ip| !ip.is_loopback());
        if addresses.is_empty() { Self::generate_loopback() } else { Self::generate_at(&addresses) }
    }

    /// As [`generate`](Self::generate), for ranks on this host: the store listens on loopback only.
    pub fn generate_loopback() -> Result<Self> {
        Self::generate_at(&[Ipv4Addr::LOCALHOST.into()])
    }

    /// As [`generate`](Self::generate), with the addresses of this host that ranks should try, in order.
    /// The first five are used. If the first is a loopback address, the store listens there only.
    pub fn generate_at(addresses: &[IpAddr]) -> Result<Self> {
        let mut addresses: Vec<_> = addresses.iter().map(IpAddr::to_canonical).collect();
        addresses.retain(|ip| !ip.is_unspecified());
        let first =
            *addresses.first().ok_or_else(|| Error::invalid("an id needs an address of this host"))?;
        addresses.truncate(if first.is_loopback() { 1 } else { MAX_ADDRESSES });
        let token = auth::nonce()?;
        let mut options = ServerOptions::default().secret(Some(&auth::hex(&token)));
        options.until_deserted = true;
        let server = StoreServer::bind(&net::show(&first.to_string(), 0), options)?;
        let port = server.port();
        server.detach();
        Ok(Self { port, process: this_process(), token, addresses })
    }

    /// Connects to the id's store.
    #[doc(hidden)]
    pub fn open_store(&self, timeout: Duration) -> Result<Meeting> {
        let secret = auth::hex(&self.token);
        let mut options = StoreOptions::default().timeout(timeout).secret(Some(&secret)).count_as_worker();
        options.demand_proof = true;
        if self.process == this_process() {
            // The connection itself keeps this server alive.
            options.server = Some(Arc::new(()));
        }
        let hosts = self.addresses.iter().map(IpAddr::to_string).collect();
        Ok(Meeting::new(TcpStore::connect_any(hosts, self.port, options)?, self.addresses[0].is_loopback()))
    }

    /// The id as bytes, to send to the ranks.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut body =
            [&MAGIC[..], &self.port.to_le_bytes(), &self.process.to_le_bytes(), &self.token].concat();
        body.extend(self.addresses.iter().flat_map(|ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        }));
        let mut bytes = [0; Self::BYTES];
        bytes[..body.len()].copy_from_slice(&body);
        let checksum = Sha256::digest(&bytes[..BODY]);
        bytes[BODY..].copy_from_slice(&checksum[..Self::BYTES - BODY]);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let (port, rest) = bytes.get(..BODY)?.strip_prefix(MAGIC)?.split_first_chunk()?;
            let (process, rest) = rest.split_first_chunk()?;
            let (&token, rest) = rest.split_first_chunk()?;
            let addresses =
                rest.as_chunks::<16>().0.iter().map(|&octets| Ipv6Addr::from(octets).to_canonical());
            let addresses = addresses.take_while(|ip| !ip.is_unspecified()).collect();
            Some(Self {
                port: u16::from_le_bytes(*port),
                process: u64::from_le_bytes(*process),
                token,
                addresses,
            })
        };
        parse()
            .filter(|id| !id.addresses.is_empty() && id.to_bytes() == bytes)
            .ok_or_else(|| Error::invalid("these bytes are not a unique id that oxcl made, or are damaged"))
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("UniqueId");
        fields.field("addresses", &self.addresses).field("port", &self.port).finish_non_exhaustive()
    }
}
