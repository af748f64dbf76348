//! The rules and tuners that a new communicator starts with.

use std::sync::{Arc, Mutex, MutexGuard};

use oxcl_core::lock;
use oxcl_core::settings::{Config, TUNER_FILE, TUNER_PLUGIN};
use oxcl_schedule::Topology;
use oxcl_tune::{PluginTuner, Policy, Rule, Table, Tuner};

use crate::{Communicator, Error, Result};

const MOST_OVERRIDES: usize = 1024;

/// What the program has set for the whole process.
#[derive(Clone)]
pub(super) struct Global {
    pub overrides: Vec<Rule>,
    pub table: Option<Arc<Table>>,
    pub tuner: Option<Arc<dyn Tuner>>,
}

pub(super) fn global() -> MutexGuard<'static, Global> {
    static GLOBAL: Mutex<Global> = Mutex::new(Global { overrides: Vec::new(), table: None, tuner: None });
    lock(&GLOBAL)
}

/// Adds `rule` as the newest, in place of any for the same calls.
pub(super) fn add_override(overrides: &mut Vec<Rule>, rule: Rule) -> Result<()> {
    rule.check()?;
    let calls =
        |it: &Rule| (it.kind, it.min_bytes, it.max_bytes, it.hosts, it.ranks, it.grouped, it.registered);
    overrides.retain(|old| calls(old) != calls(&rule));
    if overrides.len() >= MOST_OVERRIDES {
        return Err(Error::invalid(format!("there are already {MOST_OVERRIDES} overrides, the limit")));
    }
    overrides.push(rule);
    Ok(())
}

/// A policy whose plugin has not been started for its communicator.
pub(crate) struct Setup(Policy);

impl Setup {
    /// Reads the tuner file and finds the plugin. It comes before joining, so that the others hear of a mistake.
    pub fn load(config: &Config) -> Result<Self> {
        let Global { overrides, table, tuner } = global().clone();
        let table = table.map_or_else(|| Table::find(config).map(Arc::new), Ok)?;
        let plugin = if tuner.is_none() { oxcl_tune::find_plugin(config)? } else { None };
        Ok(Self(Policy { config: Config::default(), overrides, table, tuner, plugin }))
    }

    /// The policy of the communicator `id`.
    pub(super) fn start(self, config: Config, id: u64, topology: &Topology) -> Result<Policy> {
        let mut policy = Policy { config, ..self.0 };
        if let Some(plugin) = &policy.plugin {
            policy.tuner = Some(Arc::new(PluginTuner::start(plugin, id, topology)?));
        }
        Ok(policy)
    }
}

impl Communicator {
    /// Puts `setup` in force on a new communicator.
    pub(crate) fn tuned(self, setup: Setup) -> Result<Self> {
        let context = &self.dispatcher.context;
        match setup.start(self.config(), context.peers.id(), &context.topology) {
            Ok(started) => self.retune_with(|policy| *policy = started)?,
            Err(error) => {
                self.abort(&error.to_string());
                return Err(error);
            }
        }
        Ok(self)
    }

    /// Gives a new communicator the rules and tuner of `parent`. Only another file or plugin than its is read.
    pub(crate) fn tuned_like(self, parent: &Self) -> Result<Self> {
        let (mut policy, config) = (Policy::clone(&parent.dispatcher.planner.policy()), self.config());
        if config.text(&TUNER_FILE.spec) != policy.config.text(&TUNER_FILE.spec) {
            policy.table = Arc::new(Table::find(&config)?);
        }
        if config.text(&TUNER_PLUGIN.spec) != policy.config.text(&TUNER_PLUGIN.spec) {
            (policy.tuner, policy.plugin) = (None, oxcl_tune::find_plugin(&config)?);
        }
        self.tuned(Setup(policy))
    }
}
