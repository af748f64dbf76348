//! Measures what oxcl adds to a call over Gloo alone: the same loop on the bare shim and through a communicator.
//!
//! `cargo bench -p oxcl --bench gloo_overhead [-- RANKS [ROUNDS]]` exits non-zero if oxcl adds more than
//! 2 µs or 2%, whichever is more.
//!
//! Gloo's time wanders by more than that, with where its thread happens to run. So the two take short turns,
//! each going first equally often, over several fresh connections, and the result is the median difference.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use oxcl::{Backend, Call, Communicator, DataType, OpKind, ReduceOp};
use oxcl_core::reduce::Reducer;
use oxcl_gloo::{Collective, Directory, Gloo, Kind, Mesh, Network, Vigil};
use oxcl_testkit::{Job, Suite};

const CONNECTIONS: usize = 5;
/// The call, its bytes, and how many are made in a turn.
const ROWS: [(Kind, usize, usize); 7] = [
    (Kind::Barrier, 0, 40),
    (Kind::Broadcast, 4 << 10, 40),
    (Kind::AllReduce, 8, 20),
    (Kind::AllReduce, 4 << 10, 20),
    (Kind::AllReduce, 64 << 10, 10),
    (Kind::AllReduce, 1 << 20, 4),
    (Kind::AllReduce, 16 << 20, 1),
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

/// Nothing nudges the bare shim.
struct Unwatched;

impl Vigil for Unwatched {
    fn goes_on(&mut self, _: bool) -> bool {
        true
    }
}

/// Microseconds per call on the slowest rank.
fn turn(world: &Communicator, calls: usize, mut call: impl FnMut()) -> f64 {
    call();
    let start = Instant::now();
    (0..calls).for_each(|_| call());
    let mut time = [start.elapsed().as_secs_f64() * 1e6 / calls as f64];
    world.all_reduce(&mut time[..], ReduceOp::Max).unwrap();
    time[0]
}

/// The median, and half the width of its 95% confidence interval.
fn median(mut values: Vec<f64>) -> (f64, f64) {
    values.sort_by(f64::total_cmp);
    let (middle, last) = (values.len() / 2, values.len() - 1);
    let reach = (values.len() as f64).sqrt().ceil() as usize;
    (values[middle], (values[last.min(middle + reach)] - values[middle.saturating_sub(reach)]) / 2.0)
}

fn measure(rounds: &str) {
    let (world, gloo) = (Communicator::from_env().unwrap(), Gloo::load(None).unwrap());
    let (place, loopback) = ([world.rank(), world.world_size()], Network::Tcp(Ipv4Addr::LOCALHOST.into()));
    let (reducer, mut pairs) = (Reducer::new(DataType::F32, OpKind::Sum, 1), ROWS.map(|_| Vec::new()));
    for _ in 0..CONNECTIONS {
        let comm = world.subgroup(&(0..world.world_size()).collect::<Vec<_>>()).unwrap();
        let mut keys = Keys(&world, HashMap::new());
        let mesh = Mesh::connect(gloo, place, loopback, &mut keys, Duration::from_secs(30)).unwrap();
        for ((kind, bytes, calls), pairs) in ROWS.into_iter().zip(&mut pairs) {
            let mut data = vec![0f32; bytes / 4];
            let mut call = |is_bare: bool| match kind {
                _ if is_bare => {
                    let (output, reducer) = (data.as_mut_ptr().cast(), Some((&reducer, 4)));
                    let call = Collective { kind, root: 0, input: output, output, bytes, reducer };
                    // SAFETY: the buffer has `bytes` bytes, and every rank runs this loop.
                    _ = unsafe { mesh.run(&call, &mut Unwatched) }.unwrap();
                }
                Kind::Barrier => _ = comm.run(Call::barrier().backend(Backend::Gloo)).unwrap(),
                Kind::Broadcast => {
                    _ = comm.run(Call::broadcast(&mut data[..], 0).backend(Backend::Gloo)).unwrap()
                }
                _ => {
                    _ = comm
                        .run(Call::all_reduce(&mut data[..], ReduceOp::Sum).backend(Backend::Gloo))
                        .unwrap()
                }
            };
            for round in 0..rounds.parse().unwrap() {
                let mut times = [0.0; 2];
                for side in [round % 2, 1 - round % 2] {
                    times[side] = turn(&world, calls, || call(side == 0));
                }
                pairs.push(times);
            }
        }
        comm.close().unwrap();
    }
    for ((kind, bytes, _), pairs) in ROWS.into_iter().zip(pairs) {
        let [bare, ours] = [0, 1].map(|side| median(pairs.iter().map(|times| times[side]).collect()).0);
        let (added, doubt) = median(pairs.iter().map(|[bare, ours]| ours - bare).collect());
        let (name, target) = (format!("{kind:?}"), (bare * 0.02).max(2.0));
        let verdict = if added <= target { "met" } else { "missed" };
        println!(
            "{name:<10}{bytes:>10}{bare:>10.1}{ours:>10.1}{added:>10.1}{doubt:>8.1}{target:>8.1}  {verdict}"
        );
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
    let (ranks, rounds) = (numbers.next().unwrap_or(2), numbers.next().unwrap_or(60));
    let rows =
        Job::new("measure", ranks).argument(rounds).deadline(Duration::from_secs(3600)).run().remove(0);
    println!("{ranks} ranks, µs per call");
    println!(
        "{:<10}{:>10}{:>10}{:>10}{:>10}{:>8}{:>8}",
        "call", "bytes", "Gloo", "oxcl", "added", "±", "target"
    );
    print!("{rows}");
    if rows.contains("missed") { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
