//! Finds the shim, or says why there is none and how to get one.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use oxcl_core::lock;

use crate::abi::Functions;
use crate::fingerprint::fingerprint;
use crate::mesh::attempt;
use crate::{Failure, os};

/// The shim travels inside the library, so it needs neither the build's folder nor a place to be installed.
static SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));
/// Why it is empty, if it is.
const LACK: &str = env!("GLOO_LACK");
/// The shared libgloo that it was built against, if any.
const FINGERPRINT: &str = env!("GLOO_FINGERPRINT");
const OWN_SHIM: &str = "build a shim for your Gloo and name it in OXCL_GLOO_SHIM (see docs/backends.md)";

/// A loaded shim, and the Gloo behind it.
pub struct Gloo {
    pub(crate) functions: Functions,
    /// Major, minor and patch.
    pub version: [u32; 3],
    /// The file that Gloo's code is in.
    pub file: PathBuf,
}

impl Gloo {
    /// Loads the shim at `path`, or else the one that this build carries. Each is tried once per process.
    pub fn load(path: Option<&Path>) -> Result<&'static Self, String> {
        type Outcome = Result<&'static Gloo, String>;
        static TRIED: Mutex<BTreeMap<Option<PathBuf>, Outcome>> = Mutex::new(BTreeMap::new());
        let load = || path.map_or_else(Self::carried, Self::named).map(|gloo| &*Box::leak(Box::new(gloo)));
        lock(&TRIED).entry(path.map(Path::to_owned)).or_insert_with(load).clone()
    }

    fn named(path: &Path) -> Result<Self, String> {
        let loaded = os::open(path).and_then(Functions::find).map(Self::new);
        loaded.map_err(|error| format!("cannot use {}, which OXCL_GLOO_SHIM names: {error}", path.display()))
    }

    fn carried() -> Result<Self, String> {
        if !cfg!(target_os = "linux") {
            return Err("oxcl drives it on Linux only; here the native backend does its job".to_owned());
        }
        if SHIM.is_empty() {
            return Err(format!(
                "oxcl was built without it, because {LACK}. Install libgloo-dev and g++ and build oxcl afresh, \
                 or {OWN_SHIM}"
            ));
        }
        let loaded = os::open_bytes(SHIM).and_then(Functions::find).map(Self::new);
        let gloo = loaded.map_err(|error| format!("{error}. Install libgloo0, or {OWN_SHIM}"))?;
        // Every release of Gloo has the same number and file name, though their classes differ.
        if !FINGERPRINT.is_empty() && fingerprint(&gloo.file).as_deref() != Some(FINGERPRINT) {
            return Err(format!(
                "{} is not the Gloo that oxcl was built against. Build oxcl afresh here, or {OWN_SHIM}",
                gloo.file.display()
            ));
        }
        Ok(gloo)
    }

    fn new(functions: Functions) -> Self {
        // SAFETY: neither takes anything, and the name is a C string that the loader keeps.
        let (number, file) = unsafe { ((functions.version)(), CStr::from_ptr((functions.file)())) };
        let version = [number / 10_000, number / 100 % 100, number % 100];
        Self { functions, version, file: file.to_string_lossy().into_owned().into() }
    }

    /// Whether [`Network::Ibverbs`](crate::Network::Ibverbs) can be used here.
    pub fn check_ibverbs(&self) -> Result<(), Failure> {
        // SAFETY: it takes only the place for its complaint.
        attempt(|complaint| unsafe { (self.functions.check_ibverbs)(complaint) })
    }
}
