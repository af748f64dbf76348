//! A small character-level language model and its training text, shared by the examples.
//!
//! Nothing here knows about ranks: all communication is in the examples themselves.

mod model;
mod text;

pub use model::Model;
pub use text::{Sample, Text};
