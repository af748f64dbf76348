//! Several communicators, driven by one thread.
