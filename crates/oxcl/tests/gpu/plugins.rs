//! Tests of plugins on device memory.

pub fn register(_suite: &mut oxcl_testkit::Suite) {}
