//! Tests of windows on device memory.

pub fn register(_suite: &mut oxcl_testkit::Suite) {}
