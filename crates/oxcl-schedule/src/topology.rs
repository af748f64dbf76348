//! Which ranks share a host.

use std::collections::HashMap;
use std::hash::Hash;

/// The ranks of a communicator, grouped by host. Hosts are numbered by their lowest rank.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    host_of: Vec<u32>,
    hosts: Vec<Vec<u32>>,
}

impl Topology {
    /// From one label per rank; ranks with equal labels share a host.
    pub fn from_labels<T: Eq + Hash>(labels: impl IntoIterator<Item = T>) -> Self {
        let mut numbers = HashMap::new();
        let mut topology = Self { host_of: Vec::new(), hosts: Vec::new() };
        for (rank, label) in (0..).zip(labels) {
            let host = *numbers.entry(label).or_insert_with(|| {
                topology.hosts.push(Vec::new());
                topology.hosts.len() - 1
            });
            topology.hosts[host].push(rank);
            topology.host_of.push(host as u32);
        }
        topology
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.host_of.len()
    }

    /// The ranks of each host, in order.
    pub fn hosts(&self) -> &[Vec<u32>] {
        &self.hosts
    }

    /// The number of the host that `rank` is on.
    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank] as usize
    }

    /// How many ranks come before `rank` on its host.
    pub fn position_on_host(&self, rank: usize) -> usize {
        self.hosts[self.host_of(rank)].partition_point(|&other| (other as usize) < rank)
    }

    /// How many ranks the fullest host holds.
    pub fn most_on_a_host(&self) -> usize {
        self.hosts.iter().map(Vec::len).max().unwrap_or(0)
    }
}
