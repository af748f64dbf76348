//! The syntax of `NCCL_ALGO` and `NCCL_PROTO`: `[FUNCTION:][^]NAME,NAME,...`, with `;` between entries.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::named::same_name;
use crate::{Algorithm, CallKind, Protocol};

/// NCCL's algorithms for NVLink and InfiniBand switches, which `native` lacks.
const SWITCH_ALGORITHMS: [&str; 5] = ["collnet", "collnet_direct", "collnet_chain", "nvls", "nvls_tree"];

/// Whether `name` is one of NCCL's algorithms that reduce inside a switch.
pub fn needs_switches(name: &str) -> bool {
    SWITCH_ALGORITHMS.iter().any(|known| same_name(known, name))
}

/// What one entry lists.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct List<T> {
    excludes: bool,
    names: Vec<T>,
}

impl<T: PartialEq> List<T> {
    /// Whether `item` may be chosen.
    pub fn allows(&self, item: T) -> bool {
        self.names.contains(&item) != self.excludes
    }

    /// Whether it is allowed by name, rather than by not being excluded.
    pub fn names(&self, item: T) -> bool {
        !self.excludes && self.allows(item)
    }
}

/// A list for some kinds of call, and under `None` one for the rest.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lists<T>(BTreeMap<Option<CallKind>, List<T>>);

/// The value of `NCCL_ALGO`.
pub type AlgorithmLists = Lists<Algorithm>;
/// The value of `NCCL_PROTO`.
pub type ProtocolLists = Lists<Protocol>;

impl<T: Ord + FromStr<Err = crate::UnknownName>> Lists<T> {
    /// The list for calls of this kind, if there is one.
    pub fn of(&self, kind: CallKind) -> Option<&List<T>> {
        self.0.get(&Some(kind)).or_else(|| self.0.get(&None))
    }

    /// `is_foreign` is told each name and whether it is excluded, and picks those that mean nothing here.
    fn parse(text: &str, is_foreign: impl Fn(&str, bool) -> bool) -> Result<Self, String> {
        let mut lists = BTreeMap::new();
        for entry in text.split(';').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (kind, list) = match entry.split_once(':') {
                Some((name, list)) => match name.parse() {
                    Ok(kind) => (Some(kind), list.trim()),
                    Err(_) => return Err(format!("{name:?} is not a call, such as allreduce")),
                },
                None if lists.is_empty() => (None, entry),
                None => return Err(format!("expected a call before {entry:?}, as in allreduce:{entry}")),
            };
            let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
            let words = list.split(',').filter(|name| !name.trim().is_empty() && !is_foreign(name, excludes));
            let names = words.map(|name| name.parse().map_err(|error| format!("for {name:?}, {error}")));
            let mut names = names.collect::<Result<Vec<T>, _>>()?;
            names.sort();
            names.dedup();
            lists.insert(kind, List { excludes, names });
        }
        Ok(Self(lists))
    }
}

pub(super) fn algorithms(text: &str) -> Result<AlgorithmLists, String> {
    Lists::parse(text, |name, _| needs_switches(name))
}

/// `^LL128` guards against links that tear NCCL's 128-byte stores, which is no reason to give up `ll`.
pub(super) fn protocols(text: &str) -> Result<ProtocolLists, String> {
    Lists::parse(text, |name, excludes| excludes && same_name(name, "ll128"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_syntax_is_nccls() {
        let allowed = |text, kind| {
            let lists = algorithms(text).unwrap();
            [Algorithm::Ring, Algorithm::Tree].map(|it| lists.of(kind).is_none_or(|list| list.allows(it)))
        };
        let mixed = "Ring,CollnetDirect;AllReduce:Tree,NVLSTree;broadcast:^ring";
        assert_eq!(allowed(mixed, CallKind::Reduce), [true, false]);
        assert_eq!(allowed(mixed, CallKind::AllReduce), [false, true]);
        assert_eq!(allowed(mixed, CallKind::Broadcast), [false, true]);
        assert_eq!(allowed("allreduce:^tree", CallKind::Reduce), [true, true]);
        assert_eq!(allowed("^NVLS", CallKind::Reduce), [true, true]);
        assert_eq!(algorithms("tree, ring"), algorithms("RING,TREE,"));
        assert!(["rnig", "ring;tree", "allredce:ring"].iter().all(|bad| algorithms(bad).is_err()));

        let ll = |text| protocols(text).unwrap().of(CallKind::Reduce).unwrap().allows(Protocol::LowLatency);
        assert_eq!(["^LL128", "LL128", "^LL", "Simple"].map(ll), [true, true, false, false]);
    }
}
