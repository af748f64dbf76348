//! The `gloo` backend.
