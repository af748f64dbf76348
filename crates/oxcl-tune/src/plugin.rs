//! NCCL's tuner plugins, v4 and v5, as a [`Tuner`].

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Mutex;

use oxcl_core::settings::{self, Config, Source, warn_once};
use oxcl_core::{Algorithm, CallKind, Error, MAX_CHANNELS, Protocol, Result, lock};
use oxcl_nccl_sys::plugin::{self, Kind, Plugin};
use oxcl_nccl_sys::tuner::{self, ALGORITHMS, Costs, IGNORE, NvlDomains, PROTOCOLS, TunerV4, TunerV5};
use oxcl_schedule::Topology;

use crate::{Candidate, Choice, Query, Tuner};

const VERSIONS: [u32; 2] = [4, 5];
/// The least time in a cost table, so that the 0 with which a plugin forces a choice is below all others.
const LEAST_COST: f32 = 0.01;

/// The call that NCCL's plugins know by this number.
pub fn call_of(function: c_int) -> Option<CallKind> {
    tuner::FUNCTIONS.get(usize::try_from(function).ok()?)?.parse().ok()
}

fn unavailable(error: plugin::Error) -> Error {
    Error::Unavailable { what: "the tuner plugin".to_owned(), reason: error.to_string() }
}

/// The plugin that the settings ask for. NCCL goes on without one that it cannot load, so its variable does too.
pub fn find_plugin(config: &Config) -> Result<Option<Plugin>> {
    let (name, source) = config.lookup(&settings::TUNER_PLUGIN.spec);
    match Plugin::find(Kind::Tuner, Some(name), &VERSIONS) {
        Ok(None) if name.is_empty() => {
            Ok(Plugin::tuner_beside_net(config.get(&settings::NET_PLUGIN).as_deref(), &VERSIONS))
        }
        Err(error) if source == Source::Variable("NCCL_TUNER_PLUGIN") => {
            warn_once(format!("{error}; going on without it"));
            Ok(None)
        }
        found => found.map_err(unavailable),
    }
}

struct Context(*mut c_void);

// SAFETY: NCCL too calls a plugin from whichever thread uses the communicator, one at a time.
unsafe impl Send for Context {}

/// A plugin's state for one communicator.
pub struct PluginTuner {
    plugin: Plugin,
    context: Mutex<Context>,
    choose: Option<tuner::GetCollInfo>,
    destroy: Option<tuner::Destroy>,
}

impl PluginTuner {
    /// Starts `plugin` for the communicator `id`.
    pub fn start(plugin: &Plugin, id: u64, topology: &Topology) -> Result<Self> {
        let (ranks, hosts, mut context) = (topology.ranks(), topology.hosts().len(), ptr::null_mut());
        let fewest = topology.hosts().iter().map(Vec::len).min().unwrap_or(0) as c_int;
        // NCCL counts each host as a domain unless NVLink spans hosts.
        let mut domains =
            NvlDomains { count: hosts as c_int, fewest, most: topology.most_on_a_host() as c_int };
        let mut constants = [0.0; tuner::CONSTANTS];
        let log = plugin::logger();
        // SAFETY: the table has its version's layout, and the arguments are valid during the call.
        let (status, choose, destroy) = unsafe {
            if plugin.version == 4 {
                let table = plugin.table::<TunerV4>();
                (
                    table.init.map(|init| init(ranks, hosts, log, &mut context)),
                    table.get_coll_info,
                    table.destroy,
                )
            } else {
                let table = plugin.table::<TunerV5>();
                let status = table
                    .init
                    .map(|init| init(&mut context, id, ranks, hosts, log, &mut domains, &mut constants));
                (status, table.get_coll_info, table.finalize)
            }
        };
        status.map_or(Ok(()), |status| plugin.check("init", status)).map_err(unavailable)?;
        Ok(Self { plugin: plugin.clone(), context: Mutex::new(Context(context)), choose, destroy })
    }
}

/// A candidate's cells in NCCL's table. Our other algorithms have none.
fn cells(candidate: &Candidate) -> impl Iterator<Item = (usize, usize)> + use<> {
    let row = ALGORITHMS.iter().position(|name| name.parse::<Algorithm>() == Ok(candidate.algorithm));
    let protocol = candidate.protocol;
    let columns =
        (0..PROTOCOLS.len()).filter(move |&column| PROTOCOLS[column].parse::<Protocol>() == Ok(protocol));
    columns.filter_map(move |column| Some((row?, column)))
}

#[doc(hidden)]
impl Tuner for PluginTuner {
    fn name(&self) -> String {
        self.plugin.name()
    }

    fn choose(&self, query: &Query, candidates: &[Candidate]) -> Choice {
        let function = (0..tuner::FUNCTIONS.len() as c_int).find(|&it| call_of(it) == Some(query.kind));
        let (Some(function), Some(choose)) = (function, self.choose) else { return Choice::default() };
        let cost = |candidate: &Candidate| (candidate.predicted_us as f32).max(LEAST_COST);
        let mut before: Costs = [[IGNORE; PROTOCOLS.len()]; ALGORITHMS.len()];
        for candidate in candidates {
            cells(candidate).for_each(|(row, column)| before[row][column] = cost(candidate));
        }
        let (mut after, mut channels) = (before, 0);
        let grouped = c_int::try_from(query.grouped).unwrap_or(c_int::MAX);
        let (rows, columns) = (ALGORITHMS.len() as c_int, PROTOCOLS.len() as c_int);
        let context = lock(&self.context);
        // SAFETY: the context came from `init` and is locked, and the table has the size that is passed.
        let status = unsafe {
            let registered = query.registered.into();
            choose(
                context.0,
                function,
                query.bytes,
                grouped,
                after.as_mut_ptr().cast(),
                rows,
                columns,
                registered,
                &mut channels,
            )
        };
        if let Err(error) = self.plugin.check("getCollInfo", status) {
            warn_once(format!("{error}; choosing without it"));
            return Choice::default();
        }
        let channels = (channels > 0).then(|| (channels as usize).min(MAX_CHANNELS));
        if after == before {
            return Choice::new(None, None, channels);
        }
        let priced = candidates.iter().enumerate().filter_map(|(at, candidate)| {
            let new = cells(candidate).map(|(row, column)| after[row][column]).filter(|&cost| cost >= 0.0);
            let new = new.reduce(f32::min).or(cells(candidate).next().is_none().then(|| cost(candidate)))?;
            // To lower a cell is to ask for it, whatever its order of addition.
            (candidate.keeps_order || at == 0 || new < cost(candidate)).then_some((candidate, new))
        });
        let best = priced.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(candidate, _)| candidate);
        Choice::new(best.map(|it| it.algorithm), best.map(|it| it.protocol), channels)
    }
}

impl Drop for PluginTuner {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: the context came from `init`, and is not used again.
            _ = unsafe { destroy(lock(&self.context).0) };
        }
    }
}
