//! How plugins are found, and the logger that they are given.
