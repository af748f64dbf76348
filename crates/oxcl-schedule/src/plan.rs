//! The terms that algorithms are written in: who passes which block to whom, and what is combined with what.
//!
//! An algorithm is written once, as a *funnel*: a plan that brings every block to its owner. Its
//! [mirror](Plan::mirror) spreads the blocks out again, and the calls are compositions of the two.
//! A plan knows nothing of places, forms or scratch slots; `lower` works those out.

use std::collections::HashMap;

/// One input of a fold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    /// This rank's latest value of the block.
    Own,
    /// A message that holds the contributions of `ranks` ranks.
    From { peer: u32, ranks: u32 },
}

/// Replaces this rank's value of a block.
#[derive(Debug, Clone)]
pub(crate) struct Fold {
    pub block: u32,
    pub parts: Parts,
}

/// The inputs of a fold, in the order of reduction.
#[derive(Debug, Clone)]
pub(crate) enum Parts {
    Flat(Vec<Part>),
    /// Each group is reduced first.
    Grouped(Vec<Vec<Part>>),
}

impl Fold {
    pub fn new(block: u32, parts: impl IntoIterator<Item = Part>) -> Self {
        Self { block, parts: Parts::Flat(parts.into_iter().collect()) }
    }

    fn peers(&self) -> impl Iterator<Item = u32> {
        let groups = match &self.parts {
            Parts::Flat(parts) => std::slice::from_ref(parts),
            Parts::Grouped(groups) => groups,
        };
        groups.iter().flatten().filter_map(|part| match *part {
            Part::Own => None,
            Part::From { peer, .. } => Some(peer),
        })
    }
}

/// Passes this rank's latest value of a block to a peer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pass {
    pub to: u32,
    pub block: u32,
}

/// What becomes one round.
#[derive(Debug, Clone, Default)]
pub(crate) struct Stage {
    pub passes: Vec<Pass>,
    pub folds: Vec<Fold>,
}

/// Upper bounds on what a plan asks of any rank.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Load {
    /// Values held at once that belong in neither buffer.
    pub scratch: u32,
    pub peers: u32,
    /// Messages in one stage, either way.
    pub messages: u32,
    /// Different blocks passed in one stage.
    pub passed: u32,
    /// Different blocks received in one stage.
    pub received: u32,
    /// Whether a reduction passes on values that it has only begun.
    pub partials: bool,
}

impl Load {
    pub fn max(self, other: Self) -> Self {
        Self {
            scratch: self.scratch.max(other.scratch),
            peers: self.peers.max(other.peers),
            messages: self.messages.max(other.messages),
            passed: self.passed.max(other.passed),
            received: self.received.max(other.received),
            partials: self.partials || other.partials,
        }
    }
}

/// One rank's stages.
#[derive(Debug, Clone)]
pub(crate) struct Plan {
    pub rank: u32,
    pub ranks: u32,
    pub blocks: u32,
    pub load: Load,
    pub stages: Vec<Stage>,
}

impl Plan {
    /// The same edges run backwards, carrying finished values: an all-gather from a reduce-scatter, a
    /// broadcast from a reduce, a scatter from a gather.
    pub fn mirror(&self) -> Self {
        let flip = |stage: &Stage| {
            let passes =
                stage.folds.iter().flat_map(|fold| fold.peers().map(|to| Pass { to, block: fold.block }));
            let mut arrivals = stage.passes.clone();
            // The peer just behind us sends to us first.
            stagger(&mut arrivals, |peer| (self.rank + self.ranks - peer) % self.ranks);
            let fold = |pass: Pass| Fold::new(pass.block, [Part::From { peer: pass.to, ranks: self.ranks }]);
            Stage { passes: passes.collect(), folds: arrivals.into_iter().map(fold).collect() }
        };
        let load = Load { passed: self.load.received, received: self.load.passed, ..self.load };
        Self { load, stages: self.stages.iter().rev().map(flip).collect(), ..*self }
    }

    /// This plan, then `next`. One of the two must reach every peer that the other does.
    pub fn then(mut self, next: Self) -> Self {
        self.load = self.load.max(next.load);
        self.stages.extend(next.stages);
        self
    }

    /// Leaves out everything bound for `root`, which has it already.
    pub fn sparing(mut self, root: u32) -> Self {
        for stage in &mut self.stages {
            stage.passes.retain(|pass| pass.to != root);
            if self.rank == root {
                stage.folds.clear();
            }
        }
        self
    }
}

/// Orders `passes` to visit the peers in turn, nearest first, so that ranks do not all hit one peer at
/// once. The order of the passes to any one peer is kept.
pub(crate) fn stagger(passes: &mut [Pass], distance: impl Fn(u32) -> u32) {
    if passes.iter().all(|pass| pass.to == passes[0].to) {
        return;
    }
    let mut turns = HashMap::new();
    let mut keyed: Vec<_> = passes
        .iter()
        .map(|&pass| {
            let turn = turns.entry(pass.to).or_insert(0u32);
            *turn += 1;
            ((*turn, distance(pass.to)), pass)
        })
        .collect();
    keyed.sort_unstable_by_key(|&(key, _)| key);
    for (slot, (_, pass)) in passes.iter_mut().zip(keyed) {
        *slot = pass;
    }
}
