//! What the program says about its training run. It appears in call records and errors.
//!
//! The context is one per process. A call notes only a [`Mark`], which costs two loads.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::{Error, Result, lock};

/// The most fields at one time.
pub const MOST_FIELDS: usize = 64;
/// The most bytes in a job's name, a key or a value.
pub const LONGEST_TEXT: usize = 1024;
/// Changes of the name or fields that records can look back over.
const REMEMBERED: usize = 1024;

/// One more than the step; zero for none.
static STEP: AtomicU64 = AtomicU64::new(0);
/// How often the name or fields have changed. It changes only under the lock on `HISTORY`.
static VERSION: AtomicU64 = AtomicU64::new(0);
/// The name and fields after each change, newest first.
static HISTORY: Mutex<VecDeque<Training>> = Mutex::new(VecDeque::new());

/// The training context at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Training {
    /// The job's name.
    pub job: Option<String>,
    /// The training step.
    pub step: Option<u64>,
    /// The program's own fields.
    pub fields: BTreeMap<String, String>,
}

/// `job "gpt", step 7, phase="eval"`, with the program's text escaped; empty if nothing is set.
impl fmt::Display for Training {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let job = self.job.iter().map(|job| format!("job {job:?}"));
        let step = self.step.iter().map(|step| format!("step {step}"));
        let fields = self.fields.iter().map(|(key, value)| format!("{}={value:?}", key.escape_debug()));
        f.write_str(&job.chain(step).chain(fields).collect::<Vec<_>>().join(", "))
    }
}

/// Stands for the context at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Mark(pub(crate) [u64; 2]);

impl Mark {
    /// The context now.
    #[inline]
    pub fn now() -> Self {
        Self([STEP.load(Relaxed), VERSION.load(Relaxed)])
    }

    pub(crate) fn resolve(self) -> Training {
        let (history, [step, version]) = (lock(&HISTORY), self.0);
        let labels = history.get(VERSION.load(Relaxed).saturating_sub(version) as usize).cloned();
        Training { step: step.checked_sub(1), ..labels.unwrap_or_default() }
    }
}

fn change(texts: &[&str], edit: impl FnOnce(&mut Training)) -> Result<()> {
    if let Some(long) = texts.iter().find(|text| text.len() > LONGEST_TEXT) {
        return Err(Error::invalid(format!(
            "{} bytes of training context are past the limit of {LONGEST_TEXT}",
            long.len()
        )));
    }
    let mut history = lock(&HISTORY);
    let mut next = history.front().cloned().unwrap_or_default();
    edit(&mut next);
    if next.fields.len() > MOST_FIELDS {
        return Err(Error::invalid(format!(
            "the training context already has {MOST_FIELDS} fields, the limit"
        )));
    }
    if history.front() != Some(&next) {
        history.truncate(REMEMBERED - 1);
        history.push_front(next);
        VERSION.fetch_add(1, Relaxed);
    }
    Ok(())
}

/// The context now.
pub fn current() -> Training {
    Mark::now().resolve()
}

/// Sets the training step.
pub fn set_step(step: u64) {
    STEP.store(step.saturating_add(1), Relaxed);
}

/// Sets the job's name, of up to 1024 bytes.
pub fn set_job(name: &str) -> Result<()> {
    change(&[name], |training| training.job = Some(name.to_owned()))
}

/// Sets one of up to 64 fields, or removes it with `None`. A key or value has up to 1024 bytes.
pub fn set_field(key: &str, value: Option<&str>) -> Result<()> {
    change(&[key, value.unwrap_or_default()], |training| match value {
        Some(value) => _ = training.fields.insert(key.to_owned(), value.to_owned()),
        None => _ = training.fields.remove(key),
    })
}

/// Forgets the name, the step and all fields.
pub fn clear() {
    STEP.store(0, Relaxed);
    _ = change(&[], |training| *training = Training::default());
}
