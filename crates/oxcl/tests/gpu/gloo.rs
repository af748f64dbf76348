//! Tests of gloo on device memory.

pub fn register(_suite: &mut oxcl_testkit::Suite) {}
