//! Who has applied to rank 0, and whether they make a group. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oxcl_core::Ranks;

use super::board::{Applicant, Failure, Verdict};

/// How many sides of a disagreement an error spells out.
const MAX_SIDES: usize = 8;

pub struct Tally {
    /// Rank 0 is the first.
    applicants: Vec<Applicant>,
    ranks: BTreeSet<usize>,
    duplicates: BTreeSet<usize>,
    /// How many applicants claim each world size.
    sizes: BTreeMap<usize, usize>,
    /// The ranks that someone without the secret has claimed to be, and that have not applied.
    strangers: BTreeSet<usize>,
    /// Whether a second rank 0 has found our port taken. It may be another job's, so it dooms nothing.
    rival: bool,
    disagree: bool,
    broken: bool,
}

fn forms(applicant: &Applicant) -> BTreeMap<&str, &str> {
    applicant.agreed.iter().map(|(name, form, _)| (name.as_str(), form.as_str())).collect()
}

impl Tally {
    pub fn new(leader: Applicant) -> Self {
        let mut tally = Self {
            applicants: Vec::new(),
            ranks: BTreeSet::new(),
            duplicates: BTreeSet::new(),
            sizes: BTreeMap::new(),
            strangers: BTreeSet::new(),
            rival: false,
            disagree: false,
            broken: false,
        };
        tally.add(leader);
        tally
    }

    pub fn add(&mut self, applicant: Applicant) {
        if !self.ranks.insert(applicant.rank) {
            self.duplicates.insert(applicant.rank);
        }
        self.strangers.remove(&applicant.rank);
        *self.sizes.entry(applicant.world_size).or_default() += 1;
        self.broken |= applicant.card.is_err();
        self.disagree |= self.applicants.first().is_some_and(|leader| forms(leader) != forms(&applicant));
        self.applicants.push(applicant);
    }

    /// True if the claim is news.
    pub fn add_stranger(&mut self, rank: usize) -> bool {
        rank < self.world_size() && !self.ranks.contains(&rank) && self.strangers.insert(rank)
    }

    /// True if the claim is news.
    pub fn add_rival(&mut self) -> bool {
        !std::mem::replace(&mut self.rival, true)
    }

    fn world_size(&self) -> usize {
        self.applicants[0].world_size
    }

    pub fn applicants(&self) -> &[Applicant] {
        &self.applicants
    }

    /// Whether some rank cannot go on.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// Whether the applicants cannot make a group, whoever else comes.
    pub fn is_doomed(&self) -> bool {
        self.broken || self.disagree || self.sizes.len() > 1 || !self.duplicates.is_empty()
    }

    /// How many more are expected, going by the world size that most claim.
    pub fn awaited(&self) -> usize {
        let size =
            self.sizes.iter().max_by_key(|&(size, claims)| (claims, size)).map_or(0, |(&size, _)| size);
        size.saturating_sub(self.applicants.len())
    }

    /// Whether every rank still awaited has been claimed by someone without the secret, or takes itself for rank 0.
    pub fn awaits_only_strangers(&self) -> bool {
        self.awaited() <= self.strangers.len() + usize::from(self.rival)
    }

    /// Whether nobody has claimed some rank, with or without the secret.
    pub fn has_vacancy(&self) -> bool {
        self.ranks.len() + self.strangers.len() < self.world_size()
    }

    /// The verdict if nobody else comes.
    pub fn verdict(&self, waited: Duration) -> Verdict {
        if let Some(failure) = self.failure(waited) {
            return Err(failure);
        }
        let mut applicants: Vec<_> = self.applicants.iter().collect();
        applicants.sort_by_key(|applicant| applicant.rank);
        Ok(applicants.into_iter().filter_map(|applicant| applicant.card.clone().ok()).collect())
    }

    fn failure(&self, waited: Duration) -> Option<Failure> {
        if let Some(reason) = self.applicants.iter().find_map(|applicant| applicant.card.as_ref().err()) {
            let alike =
                self.applicants.iter().filter(|applicant| applicant.card.as_ref().err() == Some(reason));
            return Some(Failure::cannot_go_on(sorted(alike.map(|applicant| applicant.rank)), reason));
        }
        if self.sizes.len() > 1 {
            return self.disagreement("the world size (WORLD_SIZE)", |applicant| {
                (applicant.world_size, applicant.world_size.to_string())
            });
        }
        let missing: Vec<_> = (0..self.world_size()).filter(|rank| !self.ranks.contains(rank)).collect();
        let absence =
            format!("{} {} missing", Ranks(&missing), if missing.len() == 1 { "is" } else { "are" });
        let rival = (self.rival && !missing.is_empty()).then_some(0);
        if !self.duplicates.is_empty() || rival.is_some() {
            let mut failure = Failure::duplicate(sorted(self.duplicates.iter().copied().chain(rival)));
            if !missing.is_empty() {
                failure.message += &format!(", and {absence}");
            }
            let seats: BTreeSet<_> = self.applicants.iter().map(|each| (each.rank, each.process)).collect();
            if seats.len() < self.applicants.len() {
                failure.message +=
                    "; a process that makes two communicators at once must name them (Builder::name)";
            }
            return Some(failure);
        }
        if self.disagree {
            return self.differing_settings();
        }
        if missing.is_empty() {
            return None;
        }
        let mut message = format!("{absence} after {waited:.1?}, of {} ranks", self.world_size());
        if !self.strangers.is_empty() {
            let strangers = sorted(self.strangers.iter().copied());
            message += &format!(
                ": {} came with a different secret (OXCL_SECRET), or an incompatible version of oxcl",
                Ranks(&strangers)
            );
        }
        Some(Failure { message, ranks: missing })
    }

    fn differing_settings(&self) -> Option<Failure> {
        let names: BTreeSet<_> =
            self.applicants.iter().flat_map(|applicant| forms(applicant).into_keys()).collect();
        let each = names.into_iter().filter_map(|name| {
            self.disagreement(name, |applicant| {
                match applicant.agreed.iter().rfind(|entry| entry.0 == name) {
                    Some((_, form, text)) => (Some(form.clone()), format!("{text:?}")),
                    None => (None, "no such setting".into()),
                }
            })
        });
        each.reduce(|all, next| Failure {
            message: format!("{}; and {}", all.message, next.message),
            ranks: sorted(all.ranks.into_iter().chain(next.ranks)),
        })
    }

    /// Blames the ranks outside the majority or, with none, all. `view` gives a form to compare and a text.
    fn disagreement<F: Ord>(&self, what: &str, view: impl Fn(&Applicant) -> (F, String)) -> Option<Failure> {
        let mut sides = BTreeMap::new();
        for applicant in &self.applicants {
            let (form, text) = view(applicant);
            sides.entry(form).or_insert((text, Vec::new())).1.push(applicant.rank);
        }
        let mut sides: Vec<_> = sides.into_values().map(|(text, ranks)| (text, sorted(ranks))).collect();
        if sides.len() < 2 {
            return None;
        }
        sides.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
        let majority = 2 * sides[0].1.len() > self.applicants.len();
        let ranks = sorted(sides.iter().skip(majority.into()).flat_map(|(_, ranks)| ranks.iter().copied()));
        let told: Vec<_> =
            sides.iter().take(MAX_SIDES).map(|(text, ranks)| format!("{text} on {}", Ranks(ranks))).collect();
        let more = if sides.len() > MAX_SIDES { "; and others" } else { "" };
        Some(Failure { message: format!("the ranks differ in {what}: {}{more}", told.join("; ")), ranks })
    }
}

fn sorted(ranks: impl IntoIterator<Item = usize>) -> Vec<usize> {
    ranks.into_iter().collect::<BTreeSet<_>>().into_iter().collect()
}
