//! Tests of tuning on device memory.

pub fn register(_suite: &mut oxcl_testkit::Suite) {}
