//! `oxcl analyze`.
