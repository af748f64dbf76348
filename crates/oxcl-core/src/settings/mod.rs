//! The one registry of settings. Each can be given as a variable or as a hint.
//!
//! A communicator takes a [`Config`] when it is made. The first of these wins: its own hint,
//! the environment, a global hint, the default.

mod choices;
mod device;
mod failure;
mod general;
mod gloo;
pub mod lists;
mod network;
#[cfg(test)]
mod page;
pub mod parse;
mod serving;
mod stand_in;
mod traces;
mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, Once};

pub use choices::*;
pub use device::*;
pub use failure::*;
pub use general::*;
pub use gloo::*;
pub use network::*;
pub use serving::*;
pub use stand_in::*;
pub use traces::*;
pub use windows::*;

use crate::{Error, Result};

/// Variables that may be meant for real NCCL alone. A value that we cannot read draws a warning, not an error.
const FOREIGN: [&str; 5] = ["NCCL_ALGO", "NCCL_PROTO", "NCCL_NCHANNELS", "NCCL_NTHREADS", "NCCL_BUFFSIZE"];

/// What the registry knows about a setting, whatever its type.
#[derive(Debug)]
pub struct Spec {
    /// Its key as a hint.
    pub hint: &'static str,
    /// Its variables; the first one that is set wins.
    pub variables: &'static [&'static str],
    /// Its value when nothing sets it.
    pub default: &'static str,
    /// Whether all ranks must have the same value.
    pub shared: bool,
    /// What it does.
    pub about: &'static str,
    /// Checks a value, and spells it in the one way that ranks compare.
    normalize: fn(&str) -> Result<String, String>,
}

/// A setting whose values have type `T`.
#[derive(Debug)]
pub struct Setting<T> {
    /// Its names and description.
    pub spec: Spec,
    parse: fn(&str) -> Result<T, String>,
}

/// Declares settings, and a list of them for [`all`].
macro_rules! settings {
    ($list:ident: $(
        $(#[doc = $doc:literal])+
        $scope:ident $name:ident: $ty:ty = $parse:expr, $hint:literal, $variables:expr, $default:literal;
    )*) => {
        $(
            $(#[doc = $doc])+
            pub static $name: $crate::settings::Setting<$ty> = $crate::settings::Setting {
                spec: $crate::settings::Spec {
                    hint: $hint,
                    variables: &$variables,
                    default: $default,
                    shared: $crate::settings::settings!(@$scope),
                    about: concat!($($doc),+),
                    normalize: |text| $parse(text).map(|value: $ty| format!("{value:?}")),
                },
                parse: $parse,
            };
        )*
        pub(super) static $list: &[&$crate::settings::Spec] = &[$(&$name.spec),*];
    };
    (@shared) => { true };
    (@local) => { false };
}
use settings;

/// Every setting.
pub fn all() -> impl Iterator<Item = &'static Spec> {
    [
        general::GENERAL,
        choices::CHOICES,
        failure::FAILURE,
        network::NETWORK,
        device::DEVICE,
        gloo::GLOO,
        windows::WINDOWS,
        traces::TRACES,
        serving::SERVING,
        stand_in::STAND_IN,
    ]
    .into_iter()
    .flatten()
    .copied()
}

fn nearest(name: &str, known: impl Iterator<Item = &'static str>) -> &'static str {
    let name = name.to_ascii_lowercase();
    known.min_by_key(|known| strsim::levenshtein(&name, &known.to_ascii_lowercase())).unwrap_or_default()
}

impl Spec {
    /// The setting with this hint key or variable name. `value` is for the error.
    pub fn find(key: &str, value: &str) -> Result<&'static Self> {
        all().find(|spec| spec.hint == key || spec.variables.contains(&key)).ok_or_else(|| {
            let names = all().flat_map(|spec| spec.variables.iter().copied().chain([spec.hint]));
            refusal(key, value, format!("no such hint; the nearest is {}", nearest(key, names)))
        })
    }

    /// Whether two texts give this setting the same value.
    pub fn same(&self, one: &str, other: &str) -> bool {
        (self.normalize)(one) == (self.normalize)(other)
    }

    fn check(&self, name: &str, value: &str) -> Result<()> {
        (self.normalize)(value).map(drop).map_err(|problem| refusal(name, value, problem))
    }
}

fn refusal(name: &str, value: &str, problem: String) -> Error {
    Error::Setting { name: name.to_owned(), value: value.to_owned(), problem }
}

/// Checked values for some settings.
#[derive(Debug, Clone, Default)]
pub struct Hints(BTreeMap<&'static str, String>);

impl Hints {
    /// Sets a hint, by its key or by the name of one of its variables.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let spec = Spec::find(key, value)?;
        spec.check(key, value)?;
        self.0.insert(spec.hint, value.to_owned());
        Ok(())
    }

    /// A hint's value, if it is set.
    pub fn get(&self, key: &str) -> Result<Option<String>> {
        Ok(self.0.get(Spec::find(key, "")?.hint).cloned())
    }

    /// Removes a hint.
    pub fn reset(&mut self, key: &str) -> Result<()> {
        self.0.remove(Spec::find(key, "")?.hint);
        Ok(())
    }

    /// The keys that are set, with their values.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.0.iter().map(|(key, value)| (*key, value.as_str()))
    }

    /// The hints for every communicator that this process makes from now on.
    pub fn global() -> MutexGuard<'static, Self> {
        static GLOBAL: Mutex<Hints> = Mutex::new(Hints(BTreeMap::new()));
        crate::lock(&GLOBAL)
    }
}

/// Where a setting's value comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// The communicator's hint with this key.
    Hint(&'static str),
    /// This variable.
    Variable(&'static str),
    /// The global hint with this key.
    GlobalHint(&'static str),
    /// Nothing sets it.
    Default,
}

/// The value of every setting, fixed at one moment.
#[derive(Debug, Clone, Default)]
pub struct Config {
    /// The communicator's own hints.
    pub hints: Hints,
    /// By hint key, the variable that is set and its value.
    variables: BTreeMap<&'static str, (&'static str, String)>,
    global: Hints,
}

impl Config {
    /// Reads the environment and the global hints, and lays `hints` over them.
    pub fn capture(hints: &Hints) -> Result<Self> {
        warn_of_unknown_variables();
        let global = Hints::global().clone();
        Self::resolve(
            hints,
            |name| std::env::var_os(name).map(|value| value.to_string_lossy().into()),
            global,
        )
    }

    fn resolve(hints: &Hints, variable: impl Fn(&str) -> Option<String>, global: Hints) -> Result<Self> {
        let mut variables = BTreeMap::new();
        for spec in all() {
            // Launch scripts often export a variable as empty to mean unset.
            let set = |&name| Some((name, variable(name).filter(|value| !value.is_empty())?));
            let Some((name, value)) = spec.variables.iter().find_map(set) else { continue };
            match spec.check(name, &value) {
                Ok(()) => _ = variables.insert(spec.hint, (name, value)),
                Err(_) if hints.0.contains_key(spec.hint) => {}
                Err(error) if FOREIGN.contains(&name) => warn_once(format!("ignoring {error}")),
                Err(error) => return Err(error),
            }
        }
        Ok(Self { hints: hints.clone(), variables, global })
    }

    /// The settings for a communicator made from this one's: the same, over the global hints as they are now.
    pub fn inherit(&self) -> Self {
        Self { global: Hints::global().clone(), ..self.clone() }
    }

    /// A setting's value as the user wrote it, and where.
    pub fn lookup(&self, spec: &Spec) -> (&str, Source) {
        let key = spec.hint;
        (self.hints.0.get(key).map(|text| (&**text, Source::Hint(key))))
            .or_else(|| self.variables.get(key).map(|(name, text)| (&**text, Source::Variable(name))))
            .or_else(|| self.global.0.get(key).map(|text| (&**text, Source::GlobalHint(key))))
            .unwrap_or((spec.default, Source::Default))
    }

    /// What gives a setting its value, in words: `NCCL_ALGO=ring`.
    pub fn describe(&self, spec: &Spec) -> String {
        let (text, source) = self.lookup(spec);
        match source {
            Source::Hint(key) => format!("the hint {key}={text}"),
            Source::Variable(name) => format!("{name}={text}"),
            Source::GlobalHint(key) => format!("the global hint {key}={text}"),
            Source::Default => format!("the default of {}", spec.hint),
        }
    }

    /// A setting's value. This parses text, so keep it off the path of a call.
    pub fn get<T>(&self, setting: &Setting<T>) -> T {
        (setting.parse)(self.text(&setting.spec))
            .expect("values are checked as they are set, defaults by a test")
    }

    /// A setting's value as the user wrote it.
    pub fn text(&self, spec: &Spec) -> &str {
        self.lookup(spec).0
    }

    /// The settings that all ranks must agree on: a name, a form to compare, and the user's text.
    pub fn shared(&self) -> impl Iterator<Item = (&'static str, String, &str)> {
        all().filter(|spec| spec.shared).map(|spec| {
            let text = self.text(spec);
            (*spec.variables.first().unwrap_or(&spec.hint), (spec.normalize)(text).unwrap_or_default(), text)
        })
    }
}

/// Logs a warning, unless this process has logged the same one before.
pub fn warn_once(message: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if crate::lock(&SAID).insert(message.clone()) {
        crate::warn!("{message}");
    }
}

fn warn_of_unknown_variables() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let known = || all().flat_map(|spec| spec.variables.iter().copied());
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if name.starts_with("OXCL_") && !known().any(|known| known == name) {
                crate::warn!("{name} is not a setting; the nearest is {}", nearest(&name, known()));
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn defaults_parse_and_names_are_unique() {
        let mut names = std::collections::HashSet::new();
        for spec in all() {
            spec.check(spec.hint, spec.default).unwrap();
            assert!(spec.variables.iter().chain([&spec.hint]).all(|name| names.insert(*name)), "{spec:?}");
        }
    }

    #[test]
    fn own_hints_beat_variables_which_beat_global_hints() {
        let hint = |seconds| Hints(BTreeMap::from([("timeout", String::from(seconds))]));
        let timeout = |own: Hints, variable: &str| {
            let variable = |name: &str| (name == "OXCL_TIMEOUT").then(|| variable.to_owned());
            Config::resolve(&own, variable, hint("3")).unwrap().get(&TIMEOUT)
        };
        assert_eq!(timeout(hint("1"), "2"), Duration::from_secs(1));
        assert_eq!(timeout(Hints::default(), "2"), Duration::from_secs(2));
        assert_eq!(timeout(Hints::default(), ""), Duration::from_secs(3));
    }

    #[test]
    fn refusals_name_the_setting_and_the_fix() {
        let error = Hints::default().set("timout", "5").unwrap_err().to_string();
        assert_eq!(error, r#"timout="5": no such hint; the nearest is timeout"#);
        let variable = |name: &str| (name == "OXCL_TRANSPORT").then(|| "udp".to_owned());
        let error = Config::resolve(&Hints::default(), variable, Hints::default()).unwrap_err().to_string();
        assert_eq!(error, r#"OXCL_TRANSPORT="udp": expected one of shm, tcp, plugin, or auto"#);
    }
}
