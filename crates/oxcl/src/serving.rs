//! Opens the port that `OXCL_SERVE` asks for. A process has one, from its first start-up until it ends.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use oxcl_core::fork::Maker;
use oxcl_core::lock;
use oxcl_core::settings::{self, Config};
use oxcl_engine::Context;
use oxcl_serve::{Endpoint, Limits, Server, Site, Token};
use oxcl_store::Launch;

use crate::{Error, Result};

struct Serving {
    maker: Maker,
    server: Server,
    site: Arc<Site>,
}

static SERVING: Mutex<Option<Serving>> = Mutex::new(None);

/// Called before a rank looks for the others, so that it can be asked while it waits.
pub(crate) fn open(config: &Config, launch: &Launch) -> Result<()> {
    let Some(first) = config.get(&settings::SERVE) else { return Ok(()) };
    let mut serving = lock(&SERVING);
    if serving.as_ref().is_some_and(|serving| serving.maker.is_this_process()) {
        return Ok(());
    }
    // A communicator may number its ranks anew, as PyTorch's groups do. The launcher's numbers never clash.
    let launched = Launch::from_env().ok().filter(|launched| launched.world_size > 1);
    let Launch { rank, world_size, .. } = *launched.as_ref().unwrap_or(launch);
    let site = Arc::new(Site {
        rank,
        world_size,
        first_port: first.port(),
        token: config.get(&settings::SECRET).as_deref().map(Token::of),
        dump: oxcl_trace::monitor::dump_all,
        endpoints: Default::default(),
    });
    let port = site.port_of(world_size - 1).and(site.port_of(rank)).ok_or_else(|| Error::Setting {
        name: "OXCL_SERVE".to_owned(),
        value: config.text(&settings::SERVE.spec).to_owned(),
        problem: format!("{world_size} ranks need ports past 65535"),
    })?;
    let server = Server::start(SocketAddr::new(first.ip(), port), site.clone(), Limits::default())?;
    oxcl_core::info!("rank {rank} serves traces and metrics on {}", server.address());
    // What a forked child inherited has no thread behind it, and is not the child's to stop.
    std::mem::forget(serving.replace(Serving { maker: Maker::this_process(), server, site }));
    Ok(())
}

/// Called as each communicator is made. The first of all the job's ranks tells where the others serve.
pub(crate) fn start(context: &Context) -> Result<()> {
    let peers = &context.peers;
    let serving = lock(&SERVING);
    let Some(Serving { server, site, .. }) = &*serving else { return Ok(()) };
    if peers.is_subgroup() || peers.size() != site.world_size {
        return Ok(());
    }
    let (own, bound) = (peers.card(peers.rank()), server.address().ip());
    // An address that every host has, such as that of Docker's bridge, names none of them.
    let leads_away = |ip: &&IpAddr| !ip.is_loopback() && !own.addresses().contains(ip);
    let endpoint = |rank| {
        let card = peers.card(rank);
        let host = match card.shares_network_with(own) {
            true => None,
            false if bound.is_loopback() => return None,
            // A socket of IPv6 takes both families, as a rule.
            false => {
                Some(*card.addresses().iter().filter(leads_away).find(|ip| ip.is_ipv4() || bound.is_ipv6())?)
            }
        };
        Some(Endpoint { rank, host, port: site.port_of(rank)? })
    };
    site.endpoints.get_or_init(|| (0..peers.size()).filter_map(endpoint).collect());
    Ok(())
}
