//! The forms that a report takes.

mod charts;
mod page;
mod perfetto;
mod text;

use std::collections::HashMap;
use std::io::{self, Write};

use oxcl_trace::flight;
use serde::Serialize;

use crate::{Report, Verdict};

/// The version of the JSON form. Fields are only ever added to it.
const VERSION: u32 = 1;

/// Ranks that are doing the same.
#[derive(Serialize)]
struct Whereabouts {
    ranks: Vec<usize>,
    doing: String,
}

#[derive(Serialize)]
struct Json<'a> {
    version: u32,
    job: String,
    world_size: usize,
    #[serde(flatten)]
    verdict: &'a Verdict,
    whereabouts: Vec<Whereabouts>,
}

impl Report<'_> {
    fn is_accused(&self, rank: usize) -> bool {
        self.verdict.ranks.binary_search(&rank).is_ok()
    }

    /// The accused first, and apart from the others; then the smallest sets of ranks first.
    fn whereabouts(&self) -> Vec<Whereabouts> {
        let mut sets: HashMap<_, Vec<usize>> = HashMap::new();
        for rank in 0..self.job.ranks.len() {
            sets.entry((self.is_accused(rank), self.scene.describe(&self.job, rank))).or_default().push(rank);
        }
        let mut sets: Vec<_> =
            sets.into_iter().map(|((_, doing), ranks)| Whereabouts { ranks, doing }).collect();
        sets.sort_by_key(|set| (!self.is_accused(set.ranks[0]), set.ranks.len(), set.ranks[0]));
        sets
    }

    fn as_json(&self) -> Json<'_> {
        let (job, world_size) = (self.job.id.to_string(), self.job.ranks.len());
        Json { version: VERSION, job, world_size, verdict: &self.verdict, whereabouts: self.whereabouts() }
    }

    /// Writes the verdict as one line of JSON.
    pub fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, &self.as_json())?;
        writeln!(out)
    }

    /// The name and content of each rank's file for PyTorch's `torchfrtrace`.
    pub fn flight_recorder(&self) -> impl Iterator<Item = (String, Vec<u8>)> {
        // That tool takes a call that only some ranks still have on record for one that the others skipped.
        let common_start = |group: &crate::job::Group| {
            group.sides.iter().filter_map(|side| side.comm.collectives.first()).map(|call| call.seq).max()
        };
        let starts: Vec<_> = self.job.groups.iter().map(common_start).collect();
        self.job.ranks.iter().enumerate().filter(|(_, rank)| rank.dump.is_some()).map(
            move |(number, rank)| {
                let groups = rank.sides.iter().map(|side| {
                    let (calls, members) = (&side.comm.collectives, &self.job.groups[side.group].members);
                    let forgotten = calls.partition_point(|call| Some(call.seq) < starts[side.group]);
                    flight::Group {
                        comm: side.comm,
                        members: members.iter().flatten().copied().collect(),
                        calls: &calls[forgotten..],
                    }
                });
                (flight::name_for(number), flight::pickle_groups(&groups.collect::<Vec<_>>(), 0))
            },
        )
    }
}
