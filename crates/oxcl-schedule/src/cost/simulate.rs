//! Applies the cost model to real schedules.

use oxcl_core::{Algorithm, CallKind, DataType};

use super::Fabric;
use super::prices::{self, Flow, Load};
use crate::{Form, Layout, Pattern, Round, Source, Topology, build, keeps_order, supports};

/// Up to this many ranks, every rank's schedule is read.
const READ_ALL: usize = 128;

/// What the cost model expects of one algorithm.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Prediction {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// The time of the call, in microseconds.
    pub time_us: f64,
    /// The rounds of its schedule.
    pub rounds: usize,
    /// Bytes of data from the rank that sends most.
    pub bytes_sent: u64,
    /// Bytes of data from the host that sends most to other hosts.
    pub bytes_leaving_host: u64,
    /// Whether it reduces in the fixed order.
    pub keeps_order: bool,
}

/// Predicts, for each algorithm that can do it, an even call with root 0 whose larger buffer has `bytes`.
///
/// Past 128 ranks, it reads the schedule of one rank of each kind: the first, middle and last rank of the
/// first, middle, last, fullest and emptiest host.
pub fn simulate(
    kind: CallKind,
    bytes: usize,
    dtype: DataType,
    topology: &Topology,
    fabric: Fabric,
) -> Vec<Prediction> {
    let count = if kind == CallKind::Barrier { 0 } else { bytes / dtype.size() };
    let patterns =
        Algorithm::ALL.iter().map(|&algorithm| Pattern { kind, algorithm, root: 0, pairwise: false });
    let predict = |pattern| Call { pattern, count, dtype, topology, fabric }.predict();
    patterns.filter(|&pattern| supports(pattern, topology)).filter_map(predict).collect()
}

/// Some hosts, each as some of its ranks and how many ranks each of those stands for.
fn sample(topology: &Topology) -> Vec<Vec<(u32, f64)>> {
    let hosts = topology.hosts();
    let every = |host: &[u32]| host.iter().map(|&rank| (rank, 1.0)).collect();
    if topology.ranks() <= READ_ALL {
        return hosts.iter().map(|host| every(host)).collect();
    }
    let size = |host: &usize| hosts[*host].len();
    let (fullest, emptiest) = ((0..hosts.len()).max_by_key(size), (0..hosts.len()).min_by_key(size));
    let mut picked = vec![0, hosts.len().next_power_of_two() / 2, hosts.len() - 1];
    picked.extend(fullest.into_iter().chain(emptiest));
    picked.sort_unstable();
    picked.dedup();
    let kinds = |host: usize| match &hosts[host][..] {
        [first, inner @ .., last] if !inner.is_empty() => {
            vec![(*first, 1.0), (inner[inner.len() / 2], inner.len() as f64), (*last, 1.0)]
        }
        few => every(few),
    };
    picked.into_iter().map(kinds).collect()
}

/// One rank's traffic in one round: `[sent, received]`.
#[derive(Clone, Copy, Default)]
struct Traffic {
    near: [Flow; 2],
    far: [Flow; 2],
}

struct Call<'a> {
    pattern: Pattern,
    count: usize,
    dtype: DataType,
    topology: &'a Topology,
    fabric: Fabric,
}

impl Call<'_> {
    fn predict(&self) -> Option<Prediction> {
        // For each round, the busiest traffic inside a host and between hosts.
        let mut busiest: Vec<Load> = Vec::new();
        let most = self.topology.most_on_a_host() as f64;
        let (mut peers, mut bytes_sent, mut bytes_leaving_host) = (0, 0f64, 0f64);
        let (mut send_time, mut sends) = (0.0, 0.0);
        for host in sample(self.topology) {
            // For each round, this host's bytes to and from other hosts, and what is sent inside it.
            let mut totals: Vec<([f64; 2], Flow)> = Vec::new();
            for (rank, weight) in host {
                let schedule = build(self.pattern, self.topology, rank as usize)?;
                busiest.resize(schedule.rounds.len(), Default::default());
                totals.resize(schedule.rounds.len(), Default::default());
                let (layout, mut met, mut sent) =
                    (self.layout(schedule.blocks), vec![false; self.topology.ranks()], 0.0);
                for ((round, busiest), (crossing, inside)) in
                    schedule.rounds.iter().zip(&mut busiest).zip(&mut totals)
                {
                    let Traffic { near, far } = self.traffic(rank, round, layout, &mut met);
                    *crossing = [0, 1].map(|way| crossing[way] + far[way].bytes * weight);
                    let host_wide = Flow { bytes: crossing[0].max(crossing[1]), ..far[0].max(far[1]) };
                    inside.messages += near[0].messages * weight;
                    inside.bytes += near[0].bytes * weight;
                    busiest.near = busiest.near.max(near[0]).max(near[1]);
                    (busiest.all_near, busiest.far) =
                        (busiest.all_near.max(*inside), busiest.far.max(host_wide));
                    sent += near[0].bytes + far[0].bytes;
                    if !round.sends.is_empty() {
                        let load = Load { near: near[0], all_near: near[0], far: far[0] };
                        send_time += weight * prices::round(self.fabric, most, load);
                        sends += weight;
                    }
                }
                peers = peers.max(met.iter().filter(|&&met| met).count());
                bytes_sent = bytes_sent.max(sent);
            }
            bytes_leaving_host = bytes_leaving_host.max(totals.iter().map(|(crossing, _)| crossing[0]).sum());
        }
        // Along a chain, most rounds involve none of the sampled ranks. Those cost what the average send does.
        let time = |&load: &Load| match load == Load::default() && sends > 0.0 {
            true => send_time / sends,
            false => prices::round(self.fabric, most, load),
        };
        Some(Prediction {
            algorithm: self.pattern.algorithm,
            time_us: busiest.iter().map(time).sum::<f64>() + prices::links(peers as f64),
            rounds: busiest.len(),
            bytes_sent: bytes_sent as u64,
            bytes_leaving_host: bytes_leaving_host as u64,
            keeps_order: keeps_order(self.pattern, self.topology),
        })
    }

    fn layout(&self, blocks: u32) -> Layout<'static> {
        match self.pattern.kind {
            // The cap keeps the rounding of a block's length from overflowing.
            CallKind::AllReduce | CallKind::Reduce | CallKind::Broadcast => {
                Layout::split(self.count.min(isize::MAX as usize), blocks)
            }
            _ => Layout::Own(self.count.div_ceil(blocks as usize)),
        }
    }

    fn traffic(&self, rank: u32, round: &Round, layout: Layout, met: &mut [bool]) -> Traffic {
        let mut traffic = Traffic::default();
        let mut count = |way: usize, peer: u32, block: u32, form: Form| {
            let dtype = if form == Form::Partial { self.dtype.accumulator() } else { self.dtype };
            let near = self.topology.host_of(peer as usize) == self.topology.host_of(rank as usize);
            let flow = if near { &mut traffic.near[way] } else { &mut traffic.far[way] };
            flow.messages += 1.0;
            flow.bytes += layout.span(block).len as f64 * dtype.size() as f64;
            met[peer as usize] = true;
        };
        for send in &round.sends {
            count(0, send.to, send.block, send.form);
        }
        for step in &round.steps {
            for input in &step.inputs {
                if let Source::Peer(peer) = input.source {
                    count(1, peer, step.block, input.form);
                }
            }
        }
        traffic
    }
}
