//! Finds the stand-in for `libnccl.so.2`, so that programs can be started with it preloaded.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use oxcl_core::Error;
use oxcl_core::settings::{self, Config};

use crate::os;

/// Where it lies, from the folder of this code: after `cargo build`, in the wheel, and under a prefix.
const PLACES: [&str; 4] = ["libnccl.so", "libnccl.so.2", "lib/libnccl.so.2", "../lib/oxcl/libnccl.so.2"];

/// The value of `LD_PRELOAD` that puts the stand-in in front of whatever is preloaded now.
///
/// The loader skips a library that it cannot use, and the program would then run on NCCL. So it is tried here.
pub fn preload_list(config: &Config) -> Result<OsString, Error> {
    let unavailable = |reason| Error::Unavailable { what: "the stand-in for NCCL".to_owned(), reason };
    let named = config.get(&settings::STAND_IN_LIBRARY);
    let path = named.map_or_else(search, |path| check(Path::new(&path))).map_err(unavailable)?;
    if path.as_os_str().as_encoded_bytes().iter().any(|byte| b" :$".contains(byte)) {
        return Err(unavailable(format!(
            "LD_PRELOAD cannot take the space, colon or dollar sign in {path:?}; make a link to it elsewhere, \
             and set OXCL_STAND_IN_LIBRARY to that"
        )));
    }
    let mut list = path.into_os_string();
    if let Some(others) = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        list.extend([":".into(), others]);
    }
    Ok(list)
}

fn check(path: &Path) -> Result<PathBuf, String> {
    let path = std::path::absolute(path).map_err(|error| error.to_string())?;
    match os::library_has(&path, c"oxclStandIn")? {
        true => Ok(path),
        false => Err(format!("{path:?} is some other library")),
    }
}

fn search() -> Result<PathBuf, String> {
    let file = os::own_file()?;
    let folder = file.parent().unwrap_or(&file);
    let missing = format!(
        "it is not beside {file:?}; install the wheel, or run `cargo build --release -p oxcl-nccl-abi`, or set \
         OXCL_STAND_IN_LIBRARY"
    );
    let present = PLACES.iter().map(|place| folder.join(place)).filter(|path| path.exists());
    present
        .map(|path| check(&path))
        .reduce(|first, next| first.or_else(|why| next.or(Err(why))))
        .unwrap_or(Err(missing))
}
