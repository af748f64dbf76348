//! One-sided calls.
