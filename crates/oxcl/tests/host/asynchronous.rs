//! Soon.
pub fn register(_: &mut oxcl_testkit::Suite) {}
