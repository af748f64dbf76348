//! Saves and restores the training context, with the hints and rules in force.

use std::path::Path;
use std::sync::Arc;

use oxcl_core::settings::{self, Config, Hints};
use oxcl_trace::training::{self, LONGEST_TEXT, MOST_FIELDS};
use oxcl_tune::{Checkpoint, Policy, Table};

use super::setup::global;
use crate::{Communicator, Error, Result};

fn save(policy: &Policy, path: &Path) -> Result<()> {
    let now = training::current();
    Checkpoint { job: now.job, step: now.step, fields: now.fields, ..Checkpoint::of(policy) }.save(path)
}

/// A checkpoint of which no part can be refused later.
fn read(path: &Path) -> Result<Checkpoint> {
    let saved = Checkpoint::load(path)?;
    let is_too_long = |text: &String| text.len() > LONGEST_TEXT;
    let has_long_text =
        saved.job.iter().chain(saved.fields.keys()).chain(saved.fields.values()).any(is_too_long);
    if has_long_text || saved.fields.len() > MOST_FIELDS {
        return Err(Error::invalid(format!(
            "the checkpoint {} has too large a training context",
            path.display()
        )));
    }
    Ok(saved)
}

fn restore_training(saved: &Checkpoint) -> Result<()> {
    training::clear();
    saved.step.into_iter().for_each(training::set_step);
    saved.job.as_deref().map_or(Ok(()), training::set_job)?;
    saved.fields.iter().try_for_each(|(key, value)| training::set_field(key, Some(value)))
}

/// Replaces the file at `path`, atomically, with the [training context](crate::training) and the hints, overrides
/// and tuner file that a communicator made now would have. It holds no secret, tuner or model.
pub fn save_checkpoint(path: impl AsRef<Path>) -> Result<()> {
    let (config, global) = (Config::capture(&Hints::default())?, global().clone());
    let table = global.table.map_or_else(|| Table::find(&config).map(Arc::new), Ok)?;
    save(&Policy { config, table, overrides: global.overrides, ..Policy::default() }, path.as_ref())
}

/// Restores the training context, and makes the checkpoint's hints, overrides and tuner file the global ones.
///
/// A variable still wins over a global hint, with a warning if they differ. A damaged file changes nothing.
pub fn load_checkpoint(path: impl AsRef<Path>) -> Result<()> {
    let saved = read(path.as_ref())?;
    Config::capture(&Hints::default())?;
    for spec in Checkpoint::settings() {
        match saved.hints.get(spec.hint) {
            Some(value) => crate::hints::set(spec.hint, value)?,
            None => crate::hints::reset(spec.hint)?,
        }
    }
    saved.compare(&Config::capture(&Hints::default())?, "wins over it");
    restore_training(&saved)?;
    let mut global = global();
    (global.overrides, global.table) = (saved.overrides, Some(Arc::new(saved.table)));
    Ok(())
}

impl Communicator {
    /// As [`tuning::save_checkpoint`](save_checkpoint), with what is in force on this communicator.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        save(&self.dispatcher.planner.policy(), path.as_ref())
    }

    /// Restores the training context, and has this communicator choose as the checkpoint says, whatever the variables.
    ///
    /// A setting that was fixed when it was made stays, with a warning if it differs. A damaged file changes nothing.
    pub fn load_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        let saved = read(path.as_ref())?;
        self.retune(|policy| {
            for spec in Checkpoint::settings().filter(|spec| settings::is_live(spec)) {
                policy.config.hints.reset(spec.hint)?;
                if saved.hints.contains_key(spec.hint) || policy.config.text(spec) != spec.default {
                    policy.config.hints.set(spec.hint, saved.value(spec))?;
                }
            }
            saved.compare(&policy.config, "was fixed when the communicator was made");
            (policy.overrides, policy.table) = (saved.overrides.clone(), Arc::new(saved.table.clone()));
            Ok(())
        })?;
        restore_training(&saved)
    }
}
