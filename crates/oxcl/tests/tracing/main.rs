//! Tests of tracing.

fn main() {
    oxcl_testkit::Suite::default().run()
}
