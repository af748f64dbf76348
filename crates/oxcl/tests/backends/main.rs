//! Tests of backends.

fn main() {
    oxcl_testkit::Suite::default().run()
}
