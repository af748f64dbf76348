//! Decides what runs each call, from hints, overrides, tuners and tuner files, and says why.
//!
//! Nothing here is on the path of a repeated call: the `oxcl` crate remembers the decisions.
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

mod backend;
mod checkpoint;
mod disk;
mod explanation;
mod file;
mod plugin;
mod policy;
mod rule;
mod tuner;

pub use checkpoint::Checkpoint;
pub use disk::{read_text, replace_file};
pub use explanation::{Explanation, Reasons};
pub use file::{COLUMNS, Row, Table};
pub use plugin::{PluginTuner, call_of, find_plugin};
pub use policy::{Policy, Site, size_class};
pub use rule::{COLLECTIVES, Rule, collective};
pub use tuner::{Candidate, Choice, Query, Tuner};
