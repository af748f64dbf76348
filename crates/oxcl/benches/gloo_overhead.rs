//! Measures what oxcl adds to a call over Gloo alone: the same loop on bare Gloo and through a communicator.
//!
//! `cargo bench -p oxcl --bench gloo_overhead [-- RANKS [ROUNDS]]` exits non-zero unless it shows that oxcl adds
//! at most 2 µs or 2%, whichever is more.
//!
//! Gloo's time wanders by far more than that, and a connection keeps its luck for a while. So each round makes
//! fresh connections, on which the two take short turns, each going first equally often. A round yields one
//! difference, and the 95% interval is that of the median over rounds. Gloo also stalls for milliseconds now and
//! then, which a median hides, so the mean difference is given too.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use oxcl::{Backend, Call, Communicator, DataType, OpKind, ReduceOp};
use oxcl_core::reduce::Reducer;
use oxcl_gloo::{Collective, Directory, Gloo, Kind, Mesh, Network};
use oxcl_testkit::{Job, Suite};

/// The call, its bytes, how many are made in a turn, and how many turns each side has in a round.
const ROWS: [(Kind, usize, usize, usize); 7] = [
    (Kind::Barrier, 0, 4, 32),
    (Kind::Broadcast, 4 << 10, 4, 32),
    (Kind::AllReduce, 8, 2, 24),
    (Kind::AllReduce, 4 << 10, 2, 24),
    (Kind::AllReduce, 64 << 10, 2, 24),
    (Kind::AllReduce, 1 << 20, 1, 16),
    (Kind::AllReduce, 16 << 20, 1, 2),
];

/// Hands the bare shim's keys round by a native all-gather.
struct Keys<'a>(&'a Communicator, HashMap<String, Vec<u8>>);

impl Directory for Keys<'_> {
    fn set(&mut self, key: &str, value: &[u8]) -> bool {
        let mut own = postcard::to_stdvec(&(key, value)).unwrap();
        own.resize(1024 * self.0.world_size(), 0);
        let mut all = vec![0; own.len() * self.0.world_size()];
        self.0.all_gather(&own[..], &mut all[..]).unwrap();
        self.1.extend(
            all.chunks(own.len()).map(|entry| postcard::from_bytes::<(String, Vec<u8>)>(entry).unwrap()),
        );
        true
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        self.1.get(key).map(Vec::as_slice)
    }
}

/// Microseconds per call. The first is not timed: it brings the ranks into step, and wakes this side's threads.
fn turn(calls: usize, mut call: impl FnMut()) -> f64 {
    call();
    let start = Instant::now();
    (0..calls).for_each(|_| call());
    start.elapsed().as_secs_f64() * 1e6 / calls as f64
}

/// The median, between the ends of its 95% confidence interval. Too few values have none.
fn median(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let (count, last) = (values.len() as f64, values.len() - 1);
    let middle = (values[last / 2] + values[values.len() / 2]) / 2.0;
    match (((count + 1.0) / 2.0 - 0.98 * count.sqrt()) as usize).checked_sub(1) {
        Some(cut) => [values[cut], middle, values[last - cut]],
        None => [f64::NEG_INFINITY, middle, f64::INFINITY],
    }
}

/// The mean, and half the width of its 95% confidence interval.
fn mean(values: &[f64]) -> [f64; 2] {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0);
    [mean, 2.0 * (variance / count).sqrt()]
}

/// For each row, the times of neighbouring turns of Gloo and oxcl, averaged over the ranks.
fn round(world: &Communicator, number: usize, data: &mut [f32]) -> [Vec<[f64; 2]>; ROWS.len()] {
    let (place, loopback) = ([world.rank(), world.world_size()], Network::Tcp(Ipv4Addr::LOCALHOST.into()));
    let (gloo, reducer) = (Gloo::load(None).unwrap(), Reducer::new(DataType::F32, OpKind::Sum, 1));
    let comm = world.subgroup(&(0..world.world_size()).collect::<Vec<_>>()).unwrap();
    let mut keys = Keys(world, HashMap::new());
    let mesh = Mesh::connect(gloo, place, loopback, &mut keys, Duration::from_secs(30)).unwrap();
    let times = ROWS.map(|(kind, bytes, calls, turns)| {
        let data = &mut data[..bytes / 4];
        let mut call = |is_bare: bool| match kind {
            _ if is_bare => {
                let (output, reducer) = (data.as_mut_ptr().cast(), Some((&reducer, 4)));
                let call = Collective { kind, root: 0, input: output, output, bytes, reducer };
                // SAFETY: the buffer has `bytes` bytes, and every rank runs this loop.
                unsafe { mesh.run_bare(&call) }.unwrap();
            }
            Kind::Barrier => _ = comm.run(Call::barrier().backend(Backend::Gloo)).unwrap(),
            Kind::Broadcast => _ = comm.run(Call::broadcast(&mut *data, 0).backend(Backend::Gloo)).unwrap(),
            _ => _ = comm.run(Call::all_reduce(&mut *data, ReduceOp::Sum).backend(Backend::Gloo)).unwrap(),
        };
        let mut times = vec![[0.0; 2]; turns];
        for (at, pair) in times.iter_mut().enumerate() {
            for side in [(at + number) % 2, 1 - (at + number) % 2] {
                pair[side] = turn(calls, || call(side == 0));
            }
        }
        world.all_reduce(times.as_flattened_mut(), ReduceOp::Avg).unwrap();
        times
    });
    comm.close().unwrap();
    times
}

fn measure(rounds: &str) {
    let (world, mut data) = (Communicator::from_env().unwrap(), vec![0f32; 4 << 20]);
    let rounds: Vec<_> = (0..rounds.parse().unwrap()).map(|at| round(&world, at, &mut data)).collect();
    let difference = |[bare, ours]: &[f64; 2]| ours - bare;
    for (row, (kind, bytes, ..)) in ROWS.into_iter().enumerate() {
        let rounds = || rounds.iter().map(|round| &round[row]);
        let [bare, ours] = [0, 1].map(|side| median(rounds().flatten().map(|pair| pair[side]))[1]);
        let [low, added, high] = median(rounds().map(|pairs| median(pairs.iter().map(difference))[1]));
        let means = rounds().map(|pairs| pairs.iter().map(difference).sum::<f64>() / pairs.len() as f64);
        let [mean, doubt] = mean(&means.collect::<Vec<_>>());
        let (name, target) = (format!("{kind:?}"), (bare * 0.02).max(2.0));
        let verdict = match (high <= target, low > target) {
            (true, _) => "met",
            (_, true) => "missed",
            _ => "unresolved",
        };
        print!("{name:<10}{bytes:>9}{bare:>9.1}{ours:>9.1}{added:>8.1}{low:>8.1}{high:>8.1}{target:>8.1}");
        println!("{mean:>8.1}{doubt:>8.1}  {verdict}");
    }
}

fn main() -> ExitCode {
    Suite::default().scenario("measure", measure);
    if let Err(error) = oxcl::availability(Backend::Gloo) {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    let mut numbers =
        std::env::args().skip(1).filter_map(|word| word.parse::<usize>().ok().filter(|&n| n > 0));
    let (ranks, rounds) = (numbers.next().unwrap_or(2), numbers.next().unwrap_or(100));
    let rows =
        Job::new("measure", ranks).argument(rounds).deadline(Duration::from_secs(3600)).run().remove(0);
    println!("{ranks} ranks, µs per call");
    println!("call          bytes     Gloo     oxcl   added    from      to  target    mean       ±");
    print!("{rows}");
    if rows.lines().all(|row| row.ends_with(" met")) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
