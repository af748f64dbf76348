//! Tests of plugins.

fn main() {
    oxcl_testkit::Suite::default().run()
}
