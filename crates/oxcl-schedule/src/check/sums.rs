//! Symbolic values: inputs and sums of them, stored so that equal expressions have equal numbers.

use std::collections::HashMap;

/// An expression. Two are equal if they differ at most by swapping the sides of additions, which changes
/// no bit of a result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Sum(usize);

pub(super) struct Sums {
    ranks: usize,
    /// The inputs take the first numbers, block by block.
    inputs: usize,
    sides: Vec<(Sum, Sum)>,
    known: HashMap<(Sum, Sum), Sum>,
}

impl Sums {
    pub fn new(ranks: usize, blocks: usize) -> Self {
        Self { ranks, inputs: ranks * blocks, sides: Vec::new(), known: HashMap::new() }
    }

    pub fn input(&self, rank: u32, block: u32) -> Sum {
        Sum(block as usize * self.ranks + rank as usize)
    }

    /// Adds `terms`, of which there is at least one, in the fixed order.
    pub fn add(&mut self, terms: &[Sum]) -> Sum {
        if let [only] = terms {
            return *only;
        }
        let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
        let (left, right) = (self.add(left), self.add(right));
        let sides = (left.min(right), left.max(right));
        *self.known.entry(sides).or_insert_with(|| {
            self.sides.push(sides);
            Sum(self.inputs + self.sides.len() - 1)
        })
    }

    /// Whether `sum` holds every rank's input of `block` exactly once, and nothing else.
    pub fn is_complete(&self, sum: Sum, block: u32) -> bool {
        let mut seen = vec![false; self.ranks];
        let mut pending = vec![sum];
        while let Some(Sum(number)) = pending.pop() {
            if let Some(index) = number.checked_sub(self.inputs) {
                pending.extend([self.sides[index].0, self.sides[index].1]);
            } else if number / self.ranks != block as usize
                || std::mem::replace(&mut seen[number % self.ranks], true)
            {
                return false;
            }
        }
        !seen.contains(&false)
    }
}
