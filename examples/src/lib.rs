//! A small character-level language model and its training text, shared by the examples.
//!
//! Nothing here knows about ranks: all communication is in the examples themselves.

mod model;
mod text;

use std::path::PathBuf;

pub use model::Model;
pub use text::{Sample, Text};

/// Samples in a batch, over all ranks.
pub const BATCH: usize = 128;
/// How often an example prints its loss.
pub const STEPS_PER_REPORT: u64 = 20;

/// The arguments that every example takes.
#[derive(clap::Args)]
pub struct Lesson {
    /// The text to learn from
    #[arg(default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../README.md"))]
    pub text: PathBuf,
    /// How many batches to train on
    #[arg(long, default_value_t = 400)]
    pub steps: u64,
}
