//! Tests of analysis.

fn main() {
    oxcl_testkit::Suite::default().run()
}
