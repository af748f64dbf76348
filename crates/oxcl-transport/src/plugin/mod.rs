//! Links over an NCCL net plugin.
//!
//! Each starts as an authenticated socket, which stays open: it carries the plugin's handles, wakes the peer
//! and tells of a death. The plugin's connections are one-way, so a link has a pair of them for its
//! [`messages`], and on some lanes a second pair for [`direct`] transfers. Whichever thread uses a link
//! drives it; the [`pump`] sets it up, and drives it while its user sleeps or computes.

#![allow(unsafe_code)]

mod accept;
mod comm;
mod direct;
mod lease;
mod link;
mod load;
mod messages;
mod pump;
mod registration;
mod registry;
mod setup;
mod state;

use std::sync::Arc;
use std::time::Duration;

use oxcl_core::settings::{self, Config};
use oxcl_core::{Error, Ranks, Result, Transport};
use oxcl_cuda::Device;

pub use self::lease::{Direct, Lease, Progress, Way};
use self::link::PluginLink;
use self::load::Nic;
pub use self::load::describe_net_plugin;
pub(crate) use self::load::{Network, Offer};
use self::pump::Pump;
pub use self::registry::Region;
use crate::{Card, Lane, Link, LinkError, MAX_PAYLOAD, Socket};

/// What all of a job's links over a plugin have in common.
#[derive(Debug, Clone, Copy)]
struct Terms {
    nic: Nic,
    traffic_class: Option<usize>,
    /// The longest message, and the longest slice of a direct transfer. All ranks have the same figures.
    payload: usize,
    slice: usize,
    /// How long the plugin may take to connect.
    patience: Duration,
}

/// The plugin that a job's ranks have agreed on.
pub(crate) struct Fabric {
    terms: Terms,
    /// For each rank of the job, whether its links run over the plugin.
    reaches: Vec<bool>,
    unpacks: bool,
    pump: Arc<Pump>,
}

impl Fabric {
    /// `None` if the job uses no plugin. That rests on the cards alone, so every rank decides alike.
    pub fn agree(
        network: Option<Network>,
        rank: usize,
        cards: &[Card],
        config: &Config,
    ) -> Result<Option<Self>> {
        let everywhere = config.get(&settings::TRANSPORT) == Some(Transport::Plugin);
        let is_far = |card: &Card| card.host() != cards[rank].host();
        if !everywhere && !cards.iter().any(is_far) {
            if let Some(problem) = &cards[rank].net_problem {
                oxcl_core::warn!("{problem}; going on without it, since the job is on one host");
            }
            return Ok(None);
        }
        if let Some(problem) = cards.iter().find_map(|card| card.net_problem.as_ref()) {
            let has_it = |&rank: &usize| cards[rank].net_problem.as_ref() == Some(problem);
            let ranks: Vec<_> = (0..cards.len()).filter(has_it).collect();
            let message = format!("the plugin transport is not available on {}: {problem}", Ranks(&ranks));
            return Err(Error::Startup { message, ranks });
        }
        let Some(first) = cards.iter().find_map(|card| card.net.as_ref()) else { return Ok(None) };
        let lacks = |&rank: &usize| cards[rank].net.as_ref().is_none_or(|offer| offer.name != first.name);
        let ranks: Vec<_> = (0..cards.len()).filter(lacks).collect();
        let Some(network) = network.filter(|_| ranks.is_empty()) else {
            let message = format!("the net plugin {} is not in use on {}", first.name, Ranks(&ranks));
            if everywhere {
                return Err(Error::Startup { message, ranks });
            }
            oxcl_core::warn!("{message}, so TCP carries the traffic between hosts");
            return Ok(None);
        };
        let offers = || cards.iter().filter_map(|card| card.net.as_ref());
        let slice = offers().map(|offer| offer.longest).fold(Direct::SLICE, usize::min);
        // A link's buffers stay registered, so they shrink as the job grows.
        let share = ((16 << 20) / cards.len()).clamp(32 << 10, MAX_PAYLOAD);
        let terms = Terms {
            nic: network.nic(cards[..rank].iter().filter(|card| !is_far(card)).count()),
            traffic_class: config.get(&settings::TRAFFIC_CLASS),
            payload: 1 << share.min(slice - messages::PREFIX).ilog2(),
            slice,
            patience: config.get(&settings::PEER_TIMEOUT),
        };
        oxcl_core::info!("rank {rank} uses device {} of the net plugin {}", terms.nic.number, first.name);
        let reaches = cards.iter().map(|card| everywhere || is_far(card)).collect();
        let unpacks = slice == Direct::SLICE && offers().all(|offer| offer.unpacks);
        let fabric = Self { terms, reaches, unpacks, pump: Arc::new(Pump::start()?) };
        fabric.use_gpu(None);
        Ok(Some(fabric))
    }

    /// Has links made in the context of `gpu`, or else of this thread's if it has one. The first GPU stays.
    pub fn use_gpu(&self, gpu: Option<&'static Device>) {
        self.pump.use_gpu(|| gpu.or_else(|| Device::in_use().ok()?));
    }

    pub fn max_payload(&self) -> usize {
        self.terms.payload
    }

    /// Whether every rank's plugin leaves the pages of a whole slice for the GPU to gather.
    pub fn unpacks(&self) -> bool {
        self.unpacks
    }

    pub fn carries(&self, lane: Lane, peer: u32) -> bool {
        !lane.is_plain_socket() && self.reaches.get(peer as usize) == Some(&true)
    }

    /// Starts to set up a link beside `socket`.
    pub fn adopt(&self, socket: Socket, lane: Lane) -> Result<Box<dyn Link>, LinkError> {
        let direct = matches!(lane, Lane::PointToPoint | Lane::DeviceData(_));
        Ok(Box::new(PluginLink::new(socket, self.terms, direct, self.pump.clone())?))
    }
}
