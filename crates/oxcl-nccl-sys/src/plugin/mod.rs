//! What NCCL's net, tuner and profiler plugins have in common: how one is found, and the logger it is given.

mod log;

use std::ffi::{CStr, c_char, c_void};
use std::fmt;
use std::ptr::NonNull;

use libloading::Library;
pub use log::{Level, Logger, logger, say};

use crate::Status;

/// No release of NCCL is near this version of any table.
const NEWEST_PROBED: u32 = 32;

/// What a plugin is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// `libnccl-net.so`, with `ncclNetPlugin_v*`
    Net,
    /// `libnccl-tuner.so`, with `ncclTunerPlugin_v*`
    Tuner,
    /// `libnccl-profiler.so`, with `ncclProfiler_v*`
    Profiler,
}

impl Kind {
    fn symbol(self, version: u32) -> String {
        match self {
            Self::Net => format!("ncclNetPlugin_v{version}"),
            Self::Tuner => format!("ncclTunerPlugin_v{version}"),
            Self::Profiler => format!("ncclProfiler_v{version}"),
        }
    }

    /// The files that NCCL tries for `name`, in order.
    fn files(self, name: Option<&str>) -> Vec<String> {
        match name {
            None => vec![format!("libnccl-{self}.so")],
            Some(file) if file.contains('/') || file.starts_with("lib") && file.ends_with(".so") => {
                vec![file.to_owned()]
            }
            Some(suffix) => vec![suffix.to_owned(), format!("libnccl-{self}-{suffix}.so")],
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Net => "net",
            Self::Tuner => "tuner",
            Self::Profiler => "profiler",
        })
    }
}

/// Why a plugin cannot be used.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    /// What the plugin is for.
    pub kind: Kind,
    /// The plugin's file, or the name that it was asked for by.
    pub name: String,
    /// What is wrong with it.
    pub problem: Problem,
}

/// What is wrong with a plugin.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Problem {
    /// No file could be loaded, for these reasons.
    Missing(String),
    /// The library has no table of this kind.
    NoTable { needed: String },
    /// Its newest table is older than any that we read.
    TooOld { found: String, needed: String },
    /// Its oldest table is newer than any that we read.
    TooNew { found: String, needed: String },
    /// One of its functions failed, or gave an answer that the interface forbids.
    Failing(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} plugin {} is ", self.kind, self.name)?;
        match &self.problem {
            Problem::Missing(why) => write!(f, "missing: {why}"),
            Problem::NoTable { needed } => write!(f, "not such a plugin: it does not export {needed}"),
            Problem::TooOld { found, needed } => {
                write!(f, "too old: it exports {found}, and oxcl needs {needed}")
            }
            Problem::TooNew { found, needed } => {
                write!(f, "too new: it exports {found}, and oxcl needs {needed}")
            }
            Problem::Failing(how) => write!(f, "failing: {how}"),
        }
    }
}

impl std::error::Error for Error {}

/// A loaded plugin. It is never unloaded, since it may have started threads.
#[derive(Debug, Clone)]
pub struct Plugin {
    /// What it is for.
    pub kind: Kind,
    /// Its file, as the loader was given it.
    pub path: String,
    /// The version of its table.
    pub version: u32,
    table: NonNull<c_void>,
}

// SAFETY: the table is constant data of a library that stays loaded.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

impl Plugin {
    /// The plugin that `name`, the value of NCCL's variable, asks for, or the default one. Of the
    /// `versions` of the table that the caller reads, the newest that the plugin has wins.
    pub fn load(kind: Kind, name: Option<&str>, versions: &[u32]) -> Result<Self, Error> {
        let files = kind.files(name);
        let mut reasons = Vec::new();
        for file in &files {
            match open(file) {
                Ok(library) => return Self::bind(kind, Box::leak(Box::new(library)), file, versions),
                Err(reason) => reasons.push(reason),
            }
        }
        reasons.dedup();
        Err(Error { kind, name: files[0].clone(), problem: Problem::Missing(reasons.join("; ")) })
    }

    /// As [`load`](Self::load), but only a plugin that was asked for by name must be usable, and the name
    /// `none` asks for none.
    pub fn find(kind: Kind, name: Option<&str>, versions: &[u32]) -> Result<Option<Self>, Error> {
        let name = name.filter(|name| !name.is_empty());
        if name.is_some_and(|name| name.eq_ignore_ascii_case("none")) {
            return Ok(None);
        }
        match Self::load(kind, name, versions) {
            Ok(plugin) => return Ok(Some(plugin)),
            Err(error) if name.is_some() => return Err(error),
            Err(error @ Error { problem: Problem::Missing(_), .. }) => oxcl_core::debug!("{error}"),
            Err(error) => oxcl_core::warn!("{error}; going on without it"),
        }
        Ok(None)
    }

    /// The tuner in one of the net libraries that `net`, the value of `NCCL_NET_PLUGIN`, lists. NCCL looks
    /// there when it finds no tuner library.
    pub fn tuner_beside_net(net: Option<&str>, versions: &[u32]) -> Option<Self> {
        let names = net.map_or(vec![None], |list| list.split(',').map(|name| Some(name.trim())).collect());
        let mut files = names.into_iter().flat_map(|name| Kind::Net.files(name));
        files.find_map(|file| {
            Self::bind(Kind::Tuner, Box::leak(Box::new(open(&file).ok()?)), &file, versions).ok()
        })
    }

    fn bind(kind: Kind, library: &'static Library, path: &str, versions: &[u32]) -> Result<Self, Error> {
        let exported: Vec<(u32, NonNull<c_void>)> = (1..=NEWEST_PROBED)
            .filter_map(|version| {
                // SAFETY: only the symbol's address is taken.
                let address = unsafe { library.get::<*mut c_void>(kind.symbol(version).as_str()) };
                Some((version, NonNull::new(*address.ok()?)?))
            })
            .collect();
        if let Some(&(version, table)) = exported.iter().rfind(|(version, _)| versions.contains(version)) {
            return Ok(Self { kind, path: path.to_owned(), version, table });
        }
        let needed = match *versions {
            [oldest, _, .., newest] => format!("one from {} to v{newest}", kind.symbol(oldest)),
            _ => versions.iter().map(|&version| kind.symbol(version)).collect::<Vec<_>>().join(" or "),
        };
        let problem = match exported.last() {
            None => Problem::NoTable { needed },
            Some(&(newest, _)) if versions.iter().all(|&version| newest < version) => {
                Problem::TooOld { found: kind.symbol(newest), needed }
            }
            Some(&(newest, _)) => Problem::TooNew { found: kind.symbol(newest), needed },
        };
        Err(Error { kind, name: path.to_owned(), problem })
    }

    /// The plugin's table.
    ///
    /// # Safety
    /// `T` is the layout of this kind of table at [`version`](Self::version).
    pub unsafe fn table<T>(&self) -> &'static T {
        // SAFETY: the caller names the type, and the library stays loaded.
        unsafe { self.table.cast().as_ref() }
    }

    /// Where the plugin's table lies.
    pub fn address(&self) -> NonNull<c_void> {
        self.table
    }

    /// What the plugin calls itself. Some net plugins settle on a name only in `init`.
    pub fn name(&self) -> String {
        // SAFETY: every table starts with its name, which is null or a C string.
        unsafe { text(self.table.cast::<*const c_char>().read()) }.unwrap_or_else(|| self.path.clone())
    }

    /// The error that says that the plugin is failing, and `how`.
    pub fn failing(&self, how: impl fmt::Display) -> Error {
        Error { kind: self.kind, name: self.path.clone(), problem: Problem::Failing(how.to_string()) }
    }

    /// Turns the `status` that the plugin's `function` just returned on this thread into a result. An error
    /// quotes the warning that the plugin logged meanwhile.
    #[inline]
    pub fn check(&self, function: &str, status: Status) -> Result<(), Error> {
        let warning = log::take_warning();
        if status == Status::SUCCESS {
            return Ok(());
        }
        let code = status.name().map_or_else(|| format!("code {}", status.0), str::to_owned);
        let warning = warning.map_or(String::new(), |warning| format!(" ({warning})"));
        Err(self.failing(format_args!("{function} returned {code}{warning}")))
    }
}

/// A copy of a C string, unless it is null.
///
/// # Safety
/// `text` is null or a C string.
pub unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

#[cfg(target_os = "linux")]
fn open(file: &str) -> Result<Library, String> {
    use libloading::os::unix;
    let file = Some(file).filter(|&file| file != "STATIC_PLUGIN");
    // SAFETY: the user vouches for the libraries that they name, whose initialisers run here.
    let opened = unsafe { unix::Library::open(file, unix::RTLD_NOW | unix::RTLD_LOCAL) };
    opened.map(Library::from).map_err(crate::functions::explain)
}

#[cfg(not(target_os = "linux"))]
fn open(_: &str) -> Result<Library, String> {
    Err("oxcl loads plugins on Linux only".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_also_tried_as_a_suffix() {
        assert_eq!(Kind::Net.files(None), ["libnccl-net.so"]);
        assert_eq!(Kind::Tuner.files(Some("example")), ["example", "libnccl-tuner-example.so"]);
        assert_eq!(Kind::Net.files(Some("libfast.so")), ["libfast.so"]);
        assert_eq!(Kind::Net.files(Some("./fast")), ["./fast"]);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn only_a_named_plugin_must_be_there() {
        let problem = |name| Plugin::find(Kind::Profiler, Some(name), &[4]).unwrap_err().to_string();
        assert!(problem("absent").starts_with("the profiler plugin absent is missing"));
        assert!(problem("absent").contains("libnccl-profiler-absent.so"));
        assert!(problem("STATIC_PLUGIN").ends_with("it does not export ncclProfiler_v4"));
        assert!(Plugin::find(Kind::Profiler, Some("none"), &[4]).unwrap().is_none());
        assert!(Plugin::find(Kind::Profiler, None, &[4]).is_ok());
    }
}
