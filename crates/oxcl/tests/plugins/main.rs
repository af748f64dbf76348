//! The public API over net plugins: the example, and the strict one that wraps it.

#![allow(unsafe_code)]

mod calls;
mod contract;
mod failures;
mod support;
mod versions;

fn main() {
    let mut suite = oxcl_testkit::Suite::default();
    calls::register(&mut suite);
    contract::register(&mut suite);
    failures::register(&mut suite);
    versions::register(&mut suite);
    suite.run()
}
