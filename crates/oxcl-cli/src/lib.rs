//! The oxcl command: launcher, benchmark and reports.
