//! Lays out the stand-in for NCCL and its header, for maturin to put in the wheel.
//!
//! Cargo builds the stand-in as a dependency, with the crates that the extension needs anyway. It may not have
//! done so yet, so this makes a link to where the library will be.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        let [out, package] = ["OUT_DIR", "CARGO_MANIFEST_DIR"]
            .map(|name| PathBuf::from(env::var_os(name).expect("cargo sets it")));
        // `out` is PROFILE/build/PACKAGE/out.
        link(Path::new("../../../../deps/libnccl.so"), &out.join("lib"), "libnccl.so.2")?;
        let header = package.join("../oxcl-nccl-abi/include/nccl.h");
        println!("cargo::rerun-if-changed={}", header.display());
        fs::create_dir_all(out.join("include"))?;
        fs::copy(header, out.join("include/nccl.h"))?;
    }
    Ok(())
}

#[cfg(unix)]
fn link(target: &Path, folder: &Path, name: &str) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    _ = fs::remove_file(folder.join(name));
    std::os::unix::fs::symlink(target, folder.join(name))
}

#[cfg(not(unix))]
fn link(_: &Path, _: &Path, _: &str) -> io::Result<()> {
    Err(io::Error::other("a wheel for Linux has to be built on a system with symbolic links"))
}
