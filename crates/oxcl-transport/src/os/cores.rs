//! The processor time that a rank may use.

use serde::{Deserialize, Serialize};

use super::system::machine::allowed_cores;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Cores {
    /// One bit for each core that it may run on.
    pub mask: Vec<u64>,
    /// How many cores' worth of time its cgroup gets, if that is fewer.
    pub quota: Option<usize>,
}

impl Cores {
    pub fn of_this_thread() -> Self {
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let allowed = allowed_cores().unwrap_or_else(|| (0..usable).collect());
        let mut mask = vec![0; allowed.last().map_or(0, |last| last / 64 + 1)];
        for core in &allowed {
            mask[core / 64] |= 1 << (core % 64);
        }
        Self { mask, quota: (usable < allowed.len()).then_some(usable) }
    }
}
