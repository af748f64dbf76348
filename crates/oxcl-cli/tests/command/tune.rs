//! `oxcl tune`.
