//! The file that lets a resumed job choose as it did before.
//!
//! Its first line is `oxcl-checkpoint VERSION SHA256`, with the digest of the rest, which is JSON.

use std::collections::BTreeMap;
use std::path::Path;

use oxcl_core::settings::{self, Config, Hints, Source, Spec};
use oxcl_core::{Error, MAX_CHANNELS, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::disk::{read_file, replace_file};
use crate::{Policy, Rule, Table};

const MAGIC: &str = "oxcl-checkpoint";
const VERSION: u32 = 1;
/// Room for the largest tuner file.
const MOST_MIB: u64 = 32;
/// The fixed settings that are kept. None of them is a secret, belongs to one host, or names code to load.
const ALSO_KEPT: [&str; 8] = [
    "backend",
    "transport",
    "timeout",
    "peer_timeout",
    "threads",
    "buffer_size",
    "device_path",
    "device_memory",
];

/// A training context, with the hints and rules in force.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Checkpoint {
    pub job: Option<String>,
    pub step: Option<u64>,
    pub fields: BTreeMap<String, String>,
    pub hints: BTreeMap<String, String>,
    pub overrides: Vec<Rule>,
    pub table: Table,
}

fn digest(body: &[u8]) -> String {
    Sha256::digest(body).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Checkpoint {
    /// The settings that a checkpoint holds.
    pub fn settings() -> impl Iterator<Item = &'static Spec> {
        settings::all().filter(|spec| settings::is_live(spec) || ALSO_KEPT.contains(&spec.hint))
    }

    /// What is in force under `policy`, wherever it was set, with no training context.
    pub fn of(policy: &Policy) -> Self {
        let set = |spec: &Spec| match policy.config.lookup(spec) {
            (_, Source::Default) => None,
            (text, _) => Some((spec.hint.to_owned(), text.to_owned())),
        };
        let (hints, table) = (Self::settings().filter_map(set).collect(), Table::clone(&policy.table));
        Self { hints, overrides: policy.overrides.clone(), table, ..Self::default() }
    }

    /// The value that `spec` had.
    pub fn value(&self, spec: &Spec) -> &str {
        self.hints.get(spec.hint).map_or(spec.default, String::as_str)
    }

    /// Warns of each setting to which `config` gives another value, and says `why` that stays.
    pub fn compare(&self, config: &Config, why: &str) {
        for spec in
            Self::settings().filter(|spec| spec.shared && !spec.same(self.value(spec), config.text(spec)))
        {
            let (saved, now) = (self.value(spec), config.describe(spec));
            oxcl_core::warn!("the checkpoint has {}={saved}, but {now} {why}", spec.hint);
        }
    }

    /// Replaces the file at `path`, atomically.
    pub fn save(&self, path: &Path) -> Result<()> {
        let body = serde_json::to_string(self).expect("all keys are strings") + "\n";
        replace_file(path, format!("{MAGIC} {VERSION} {}\n{body}", digest(body.as_bytes())).as_bytes())
    }

    /// Reads the file at `path`. Whatever this returns can be put in force.
    pub fn load(path: &Path) -> Result<Self> {
        let refusal = |why| Error::invalid(format!("the checkpoint {} {why}", path.display()));
        Self::parse(&read_file("checkpoint", path, MOST_MIB)?).map_err(refusal)
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let (head, body) = bytes.split_at(bytes.iter().position(|&it| it == b'\n').map_or(0, |at| at + 1));
        let head = String::from_utf8_lossy(head);
        let [MAGIC, version, sum] = head.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(format!("is damaged, or not a checkpoint: it does not start with a line of {MAGIC}"));
        };
        match version.parse::<u32>() {
            Ok(VERSION) if sum == digest(body) => {}
            Ok(newer) if newer > VERSION => {
                return Err(format!("has version {newer}, and this release reads version {VERSION}"));
            }
            _ => return Err("is damaged: its checksum is wrong".to_owned()),
        }
        let checkpoint: Self =
            serde_json::from_slice(body).map_err(|error| format!("is damaged: {error}"))?;
        checkpoint.check().map_err(|error| format!("cannot be used: {error}"))?;
        Ok(checkpoint)
    }

    fn check(&self) -> Result<()> {
        for (key, value) in &self.hints {
            if !Self::settings().any(|spec| spec.hint == key) {
                return Err(Error::invalid(format!("{key:?} is not a hint that a checkpoint holds")));
            }
            Hints::default().set(key, value)?;
        }
        let has_channels = |rule: &&Rule| rule.channels.is_some_and(|it| !(1..=MAX_CHANNELS).contains(&it));
        let rows = self.table.rows.iter().map(|row| &row.rule).filter(has_channels);
        self.overrides.iter().chain(rows).try_for_each(Rule::check)
    }
}
