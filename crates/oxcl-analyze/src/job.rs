//! One job, put together from its dumps: its ranks, its communicators, and one numbering for both.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use oxcl_core::{Error, Result};
use oxcl_serve::Unanswered;
use oxcl_trace::dump::{Call, Communicator, Dump, Id};

use crate::attempts::Attempt;
use crate::words::{few, ranks};
use crate::{Found, Input};

/// The sizes of all communicators together. A few bytes in a dump can stand for any number of members.
const MOST_MEMBERS: usize = 1 << 25;

pub struct Job<'a> {
    pub id: Id,
    pub ranks: Vec<Rank<'a>>,
    /// Largest first.
    pub groups: Vec<Group<'a>>,
    /// What a reader should know about the dumps themselves.
    pub notes: Vec<String>,
}

#[derive(Default, Clone)]
pub struct Rank<'a> {
    pub host: Option<&'a str>,
    pub dump: Option<&'a Dump>,
    /// Whether its dump is there, to the end.
    pub whole: bool,
    pub sides: Vec<Side<'a>>,
    pub unanswered: Option<&'a (SocketAddr, Unanswered)>,
    /// What its clock read at the job's time 0.
    pub zero: u64,
}

/// A communicator.
pub struct Group<'a> {
    /// Its name in a sentence.
    pub label: String,
    /// The job's number for each of its ranks. One that started its own group and left no dump is unknown.
    pub members: Vec<Option<usize>>,
    pub sides: Vec<Side<'a>>,
}

/// One rank's view of a communicator.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub rank: usize,
    pub group: usize,
    pub comm: &'a Communicator,
}

impl<'a> Side<'a> {
    /// The collective with this number, if it is still on record.
    pub fn collective(&self, seq: u64) -> Option<&'a Call> {
        let calls = &self.comm.collectives;
        calls.get(seq.checked_sub(calls.first()?.seq)? as usize).filter(|call| call.seq == seq)
    }

    pub fn calls(&self) -> impl Iterator<Item = &'a Call> + use<'a> {
        self.comm.collectives.iter().chain(&self.comm.point_to_point)
    }
}

impl<'a> Rank<'a> {
    /// The job's time, in seconds, for a reading of this rank's clock.
    pub fn at(&self, nanos: u64) -> f64 {
        nanos.wrapping_sub(self.zero) as i64 as f64 / 1e9
    }

    /// When `call` began and ended, if it did both.
    pub fn span(&self, call: &Call) -> Option<(f64, f64)> {
        Some((self.at(call.started?), self.at(call.ended?)))
    }

    pub fn calls(&self) -> impl Iterator<Item = (Side<'a>, &'a Call)> {
        self.sides.iter().flat_map(|&side| side.calls().map(move |call| (side, call)))
    }
}

impl Group<'_> {
    pub fn member(&self, rank: usize) -> Option<usize> {
        *self.members.get(rank)?
    }

    /// The job's numbers for those of its own that are known, in order.
    pub fn translate(&self, ranks: &[usize]) -> Vec<usize> {
        sorted(ranks.iter().filter_map(|&rank| self.member(rank)))
    }
}

/// In order, and each once.
pub fn sorted(ranks: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut ranks: Vec<_> = ranks.into_iter().collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

impl<'a> Job<'a> {
    pub fn new(attempt: &Attempt<'a>, input: &'a Input, notes: Vec<String>) -> Result<Self> {
        let dumps = || attempt.dumps.values().copied();
        let sizes = dumps().flat_map(|Found { dump, .. }| {
            dump.communicators
                .iter()
                .map(|comm| comm.job_size)
                .chain([dump.world_size, dump.rank.saturating_add(1)])
        });
        let size = sizes.max().unwrap_or(1);
        let zero = dumps().map(|found| found.dump.started).min().unwrap_or(0);
        let mut job = Self {
            id: attempt.id,
            ranks: vec![Rank { zero, ..Rank::default() }; size],
            groups: Vec::new(),
            notes,
        };
        let mut sides: HashMap<Id, Vec<(usize, &Communicator)>> = HashMap::new();
        for Found { dump, whole } in dumps() {
            let usable = |comm: &&Communicator| {
                comm.rank < comm.members.len() && comm.members.len() <= size && comm.job_rank < size
            };
            let comms = || dump.communicators.iter().filter(usable);
            let in_job = |comm: &Communicator| (comm.job_size == size).then_some(comm.job_rank);
            let own = comms().find_map(in_job).unwrap_or(dump.rank);
            for rank in comms().filter_map(in_job).chain([own]) {
                let rank = &mut job.ranks[rank];
                (rank.dump, rank.whole, rank.host) = (Some(dump), *whole, Some(&*dump.host));
            }
            comms()
                .for_each(|comm| sides.entry(comm.id).or_default().push((in_job(comm).unwrap_or(own), comm)));
        }
        let largest =
            |sides: &Vec<(usize, &Communicator)>| sides.iter().map(|side| side.1.members.len()).max();
        let members: usize = sides.values().filter_map(largest).sum();
        if members > MOST_MEMBERS {
            return Err(Error::invalid(format!(
                "the job's communicators have {members} members in all, past the limit of {MOST_MEMBERS}"
            )));
        }
        job.form_groups(sides.into_values().collect());
        for (&rank, why) in input.unanswered.range(..size) {
            job.ranks[rank].unanswered = job.ranks[rank].dump.is_none().then_some(why);
        }
        job.note_gaps(&input.elsewhere);
        Ok(job)
    }

    fn form_groups(&mut self, mut groups: Vec<Vec<(usize, &'a Communicator)>>) {
        let size = self.ranks.len();
        groups.iter_mut().for_each(|sides| sides.sort_by_key(|side| side.0));
        groups.sort_by_key(|sides| (size - sides[0].1.members.len(), sides[0].1.created, sides[0].1.id));
        let numbers: HashMap<_, _> =
            groups.iter().flatten().map(|(rank, comm)| ((comm.job, comm.job_rank), *rank)).collect();
        let number = |comm: &Communicator, rank: usize| match comm.job_size == size {
            true => Some(rank).filter(|&rank| rank < size),
            false => numbers.get(&(comm.job, rank)).copied(),
        };
        let mut uses: HashMap<&str, usize> = HashMap::new();
        groups.iter().for_each(|sides| *uses.entry(&sides[0].1.name).or_default() += 1);
        for (group, sides) in groups.iter().enumerate() {
            let first = sides[0].1;
            let sides: Vec<_> = sides.iter().map(|&(rank, comm)| Side { rank, group, comm }).collect();
            for side in &sides {
                self.ranks[side.rank].sides.push(*side);
                for (&rank, host) in &side.comm.hosts {
                    number(side.comm, rank)
                        .into_iter()
                        .for_each(|rank| _ = self.ranks[rank].host.get_or_insert(host));
                }
            }
            let label = match uses[&*first.name] {
                1 if !first.name.is_empty() => format!("\"{}\"", first.name),
                _ => format!("\"{}\" ({:.6})", first.name, first.id.to_string()),
            };
            self.groups.push(Group {
                label,
                members: first.members.iter().map(|rank| number(first, rank)).collect(),
                sides,
            });
        }
    }

    fn note_gaps(&mut self, elsewhere: &BTreeMap<usize, IpAddr>) {
        let absent = self.those(|rank| rank.dump.is_none() && rank.unanswered.is_none());
        let (unasked, absent): (Vec<_>, Vec<_>) =
            absent.into_iter().partition(|rank| elsewhere.contains_key(rank));
        let hosts: BTreeSet<_> = unasked.iter().map(|rank| elsewhere[rank]).collect();
        let hosts = few(&hosts.iter().map(IpAddr::to_string).collect::<Vec<_>>(), ", ");
        let cut = self.those(|rank| rank.dump.is_some() && !rank.whole);
        let silent = self.ranks.iter().enumerate().filter_map(|(number, rank)| {
            rank.unanswered.map(|(address, why)| format!("rank {number} at {address}: {why}"))
        });
        let silent: Vec<_> = silent.collect();
        let notes = [
            (!unasked.is_empty()).then(|| {
                format!("Did not ask {} at {hosts}: add --follow to ask other hosts", ranks(&unasked))
            }),
            (!absent.is_empty()).then(|| format!("No dump from {}", ranks(&absent))),
            (!cut.is_empty()).then(|| format!("Only part of a dump from {}", ranks(&cut))),
            (!silent.is_empty()).then(|| format!("No answer from {}", few(&silent, "; "))),
        ];
        self.notes.splice(..0, notes.into_iter().flatten());
    }

    /// The ranks that pass `test`.
    pub fn those(&self, test: impl Fn(&Rank) -> bool) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&rank| test(&self.ranks[rank])).collect()
    }

    pub fn sides(&self) -> impl Iterator<Item = Side<'a>> {
        self.groups.iter().flat_map(|group| group.sides.iter().copied())
    }

    /// The hosts of these ranks, where known, each once.
    pub fn hosts(&self, ranks: &[usize]) -> Vec<String> {
        let mut seen = std::collections::HashSet::new();
        let hosts = ranks.iter().filter_map(|&rank| self.ranks[rank].host);
        hosts.filter(|host| !host.is_empty() && seen.insert(*host)).map(str::to_owned).collect()
    }
}
