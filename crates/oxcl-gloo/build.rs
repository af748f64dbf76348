//! Compiles the shim, which the crate then carries as bytes. Where it cannot, the crate carries the reason.

#[path = "src/fingerprint.rs"]
mod fingerprint;

use std::path::{Path, PathBuf};
use std::process::Command;

const SOURCE: &str = "shim/shim.cpp";

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

/// The words of a variable that whoever builds may set.
fn words(name: &str) -> Vec<String> {
    println!("cargo::rerun-if-env-changed={name}");
    variable(name).split_whitespace().map(str::to_owned).collect()
}

/// What the C++ compiler prints for `arguments`.
fn compiler(arguments: &[&str]) -> Result<String, String> {
    let mut program = words("CXX");
    program.extend(program.is_empty().then(|| "c++".to_owned()));
    let mut command = Command::new(&program[0]);
    command.args(&program[1..]).args(words("CXXFLAGS")).args(arguments).args(words("LDFLAGS"));
    let output = command.output().map_err(|_| format!("there was no C++ compiler ({})", program[0]))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let errors = String::from_utf8_lossy(&output.stderr);
    let first = errors.lines().find(|line| line.contains("error") || line.contains("cannot find"));
    Err(first.unwrap_or("the C++ compiler failed").to_owned())
}

/// Returns the shared libgloo that the shim needs, unless Gloo is linked into it.
fn build(shim: &Path) -> Result<Option<PathBuf>, String> {
    if variable("CARGO_CFG_TARGET_OS") != "linux" || variable("TARGET") != variable("HOST") {
        return Err("it was not built on its target".to_owned());
    }
    compiler(&["--version"])?;
    compiler(&["-E", "-x", "c++", "-include", "gloo/config.h", "/dev/null"])
        .map_err(|_| "Gloo's headers were not installed")?;
    let (level, shim) = (if variable("OPT_LEVEL") == "0" { "-O0" } else { "-O2" }, shim.to_string_lossy());
    let attempt = |standard| {
        let flags = ["-shared", "-fPIC", "-pthread", "-s", "-fvisibility=hidden", "-Wl,-z,defs"];
        let libraries = ["-lgloo", "-ldl", "-Wl,--exclude-libs,ALL", "-Wl,--trace"];
        compiler(&[&[standard, level, SOURCE, "-o", &shim], &flags[..], &libraries].concat())
    };
    let linked = attempt("-std=c++20").or_else(|_| attempt("-std=c++17")).map_err(|error| {
        println!("cargo::warning=building without the gloo backend: {error}");
        format!("its shim did not compile ({error})")
    })?;
    let mut files = linked.split(|c: char| c.is_whitespace() || "()".contains(c));
    Ok(files.find(|file| file.ends_with("/libgloo.so")).map(PathBuf::from))
}

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let shim = PathBuf::from(variable("OUT_DIR")).join("shim.so");
    let (library, lack) = build(&shim).map_or_else(|lack| (None, lack), |library| (library, String::new()));
    if !lack.is_empty() {
        std::fs::write(&shim, []).expect("cargo's folder is writable");
    }
    library.iter().for_each(|library| println!("cargo::rerun-if-changed={}", library.display()));
    let fingerprint = library.and_then(|library| fingerprint::fingerprint(&library));
    println!("cargo::rustc-env=GLOO_FINGERPRINT={}", fingerprint.unwrap_or_default());
    println!("cargo::rustc-env=GLOO_LACK={lack}");
}
