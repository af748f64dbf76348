//! Tests of windows.

fn main() {
    oxcl_testkit::Suite::default().run()
}
