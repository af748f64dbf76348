//! Tests of tuning.

fn main() {
    oxcl_testkit::Suite::default().run()
}
