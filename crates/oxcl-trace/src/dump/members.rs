//! Lists of ranks, stored so that the dumps of a job do not grow with the square of its size.

use oxcl_core::MAX_RANKS;
use serde::{Deserialize, Serialize};

/// The first rank, how many there are, and the distance from each to the next.
type Run = (u32, u32, i32);

/// A list of ranks. It is stored as runs of `[first, count, stride]`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<Run>")]
pub struct Members(Vec<Run>);

fn nth((first, _, stride): Run, index: u32) -> i64 {
    i64::from(first) + i64::from(index) * i64::from(stride)
}

impl Members {
    /// How many there are.
    pub fn len(&self) -> usize {
        self.0.iter().map(|run| run.1 as usize).sum()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The one at `index`.
    pub fn get(&self, mut index: usize) -> Option<usize> {
        for &run in &self.0 {
            match index.checked_sub(run.1 as usize) {
                Some(rest) => index = rest,
                None => return Some(nth(run, index as u32) as usize),
            }
        }
        None
    }

    /// All of them, in order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|&run| (0..run.1).map(move |index| nth(run, index) as usize))
    }
}

impl FromIterator<usize> for Members {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        for rank in ranks {
            match runs.last_mut() {
                Some(run) if run.1 == 1 => *run = (run.0, 2, rank as i32 - run.0 as i32),
                Some(run) if nth(*run, run.1) == rank as i64 => run.1 += 1,
                _ => runs.push((rank as u32, 1, 1)),
            }
        }
        Self(runs)
    }
}

impl TryFrom<Vec<Run>> for Members {
    type Error = &'static str;

    fn try_from(runs: Vec<Run>) -> Result<Self, Self::Error> {
        let exists = |rank| (0..MAX_RANKS as i64).contains(&rank);
        let members = Self(runs);
        let fits = members.len() <= MAX_RANKS
            && members.0.iter().all(|&run| exists(nth(run, 0)) && exists(nth(run, run.1.saturating_sub(1))));
        if fits { Ok(members) } else { Err("a list of ranks is out of range") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_order_survives_and_regular_ones_are_short() {
        let odd = [7, 5, 3, 0, 9, 10, 11, 2];
        let members: Members = odd.into_iter().collect();
        assert!(members.iter().eq(odd));
        assert_eq!((members.get(5), members.get(8)), (Some(10), None));
        let strided: Members = (3..4096).step_by(8).collect();
        assert_eq!(serde_json::to_string(&strided).unwrap(), "[[3,512,8]]");
        assert!(serde_json::from_str::<Members>("[[3,5,-1]]").is_err());
    }
}
