//! Gives the library NCCL's soname, by which it satisfies programs that were linked with NCCL.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // `rustc-link-arg-cdylib` would give the name to the Python extension too.
        println!("cargo::rustc-link-arg=-Wl,-soname,libnccl.so.2");
        // Its threads outlive the calls that start them, so `dlclose` must leave the code in place.
        println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
        // A `pnccl` twin must reach our function, even where a tool has defined another of that name.
        println!("cargo::rustc-link-arg=-Wl,-Bsymbolic");
    }
}
