//! Races the candidates at each size. They take turns, so that a spell of noise hits all alike.

use clap::Parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use oxcl::tuning::Query;
use oxcl::{Algorithm, Backend, CallKind, Communicator, Protocol, ReduceOp};
use oxcl_tune::COLLECTIVES;

use super::rules::median;
use super::{Args, Timing};
use crate::bench::buffer::Place;
use crate::bench::workload::Workload;
use crate::{Device, Failure, Result, bench, log};

/// Long enough to hide the barrier in front of it, and short enough that most batches meet no noise.
const BATCH_US: f64 = 1000.0;
const MOST_CALLS: usize = 2000;
/// From this many rounds on, a candidate drops out if its best time is this far behind the best median.
const HEATS: usize = 5;
const HOPELESS: f64 = 1.3;
/// Calls that take long vary little, so a size gets no more rounds than the heats once it has had this long.
const SIZE_BUDGET_US: f64 = 600_000.0;
/// Past this size, `ll` has no chance.
const LONGEST_LOW_LATENCY: usize = 16 << 10;

#[derive(Parser)]
struct BenchFlags {
    #[command(flatten)]
    args: bench::Args,
}

struct Entrant {
    timing: Timing,
    flags: bench::Args,
}

fn entrants(args: &Args, comm: &Communicator, kind: CallKind, bytes: usize) -> Result<Vec<Entrant>> {
    let (ranks, hosts, on_gpu) = (comm.world_size(), comm.hosts(), args.device == Device::Cuda);
    let default = comm.explain(&Query::new(kind, bytes).dtype(args.dtype).device(on_gpu))?;
    let protocols = match bytes <= LONGEST_LOW_LATENCY && !on_gpu {
        true => Protocol::ALL,
        false => std::slice::from_ref(&default.protocol),
    };
    let channels = match &args.channels[..] {
        [] if hosts > 1 && bytes > LONGEST_LOW_LATENCY => &[None, Some(4)],
        [] => &[None][..],
        listed => listed,
    };
    // On one host, it is another algorithm's schedule over again.
    let algorithms = Algorithm::ALL
        .iter()
        .filter(|&&it| it != Algorithm::TwoLevel || hosts > 1 || it == default.algorithm);
    let mut entrants = Vec::new();
    for &algorithm in algorithms.filter(|&&algorithm| args.may_use(kind, algorithm, ranks)) {
        for (&protocol, &channels) in protocols.iter().flat_map(|it| channels.iter().map(move |n| (it, n))) {
            let words = format!(
                "bench {kind} --dtype {} --backend native --algorithm {algorithm} --protocol {protocol} --channels {}",
                args.dtype,
                channels.map_or("auto".to_owned(), |channels| channels.to_string())
            );
            let flags = BenchFlags::try_parse_from(words.split(' '));
            let timing = Timing {
                op: kind,
                ranks,
                hosts: Some(hosts),
                bytes: bytes as u64,
                backend: Backend::Native,
                algorithm,
                protocol: Some(protocol),
                channels,
                time_us: 0.0,
                default: (algorithm, protocol, channels)
                    == (default.algorithm, default.protocol, default.channels),
            };
            entrants.push(Entrant {
                timing,
                flags: flags.map_err(|error| Failure::Usage(error.to_string()))?.args,
            });
        }
    }
    Ok(entrants)
}

/// Every rank sees the slowest rank's times, so all go through the same rounds.
fn race(args: &Args, comm: &Communicator, place: &Place, entrants: &[Entrant]) -> Result<Vec<Timing>> {
    let mut work = Workload::new(&entrants[0].flags, comm, place, entrants[0].timing.bytes as usize)?;
    work.refill(&[0; 4096])?;
    let mut round = |running: &[usize], calls: usize| -> Result<Vec<f64>> {
        let mut times = vec![0.0; entrants.len()];
        for &at in running {
            work.args = &entrants[at].flags;
            times[at] = work.time(calls, 0)?.as_secs_f64() * 1e6 / calls as f64;
        }
        comm.all_reduce(&mut times[..], ReduceOp::Max)?;
        Ok(times)
    };
    let mut running: Vec<_> = (0..entrants.len()).collect();
    // The first rounds open links and touch memory, and find how many calls make a batch.
    let mut calls = 1;
    for warmed in 1..=3 {
        let quickest = round(&running, calls)?.into_iter().fold(f64::INFINITY, f64::min);
        // The same for all, since the calls of a batch overlap, and the root takes turns.
        calls = ((BATCH_US / quickest) as usize).clamp(1, MOST_CALLS);
        if warmed > 1 && calls == 1 {
            break;
        }
    }
    let (mut samples, mut spent) = (vec![Vec::new(); entrants.len()], 0.0);
    let mut order = fastrand::Rng::with_seed(0);
    for done in 1..=args.rounds {
        order.shuffle(&mut running);
        let times = round(&running, calls)?;
        running.iter().for_each(|&at| samples[at].push(times[at]));
        spent += times.iter().sum::<f64>() * calls as f64;
        if done >= HEATS {
            let best = running.iter().map(|&at| median(&samples[at])).fold(f64::INFINITY, f64::min);
            running.retain(|&at| samples[at].iter().any(|&time| time <= best * HOPELESS));
            if running.len() == 1 || spent > SIZE_BUDGET_US {
                break;
            }
        }
    }
    let bytes = (work.shape.count * args.dtype.size()) as u64;
    let timed = |(entrant, time_us): (&Entrant, f64)| Timing { bytes, time_us, ..entrant.timing };
    Ok(entrants.iter().zip(typical_times(&samples, &running)).map(timed).collect())
}

/// Each entrant's time, from its `samples` by round. The `finishers` have one for every round.
///
/// A machine's speed may change during a race, and plain medians could then come from different spells. So each
/// sample is taken relative to the finishers' in its own round.
fn typical_times(samples: &[Vec<f64>], finishers: &[usize]) -> Vec<f64> {
    let level = |round: usize| {
        let logs = finishers.iter().map(|&at| samples[at][round].ln());
        (logs.sum::<f64>() / finishers.len() as f64).exp().max(f64::MIN_POSITIVE)
    };
    let levels: Vec<_> = (0..samples[finishers[0]].len()).map(level).collect();
    let typical = |times: &Vec<f64>| {
        let ratios: Vec<_> = times.iter().zip(&levels).map(|(time, level)| time / level).collect();
        median(&ratios) * median(&levels)
    };
    samples.iter().map(typical).collect()
}

pub(super) fn measure(args: &Args, comm: &Communicator) -> Result<Vec<Timing>> {
    let sizes = |kind| if kind == CallKind::Barrier { &[0][..] } else { &args.sizes };
    let kinds = COLLECTIVES.into_iter().filter(|kind| args.kinds.is_empty() || args.kinds.contains(kind));
    let races: Vec<_> = kinds.flat_map(|kind| sizes(kind).iter().map(move |&bytes| (kind, bytes))).collect();
    if comm.rank() == 0 && cfg!(debug_assertions) {
        log::say("warning: this is a debug build; tune with --release");
    }
    let style =
        ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}, {elapsed}").expect("the template is valid");
    let bar = if comm.rank() == 0 { ProgressBar::new(races.len() as u64) } else { ProgressBar::hidden() };
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    let (place, mut timings) = (Place::new(args.device, comm)?, Vec::new());
    for (kind, bytes) in races {
        bar.set_message(format!("{kind} of {bytes} bytes"));
        timings.extend(race(args, comm, &place, &entrants(args, comm, kind, bytes)?)?);
        bar.inc(1);
    }
    Ok(timings)
}

#[cfg(test)]
mod tests {
    use super::typical_times;

    #[test]
    fn a_change_of_speed_favours_nobody() {
        // The machine halves its speed in the third round, between two equals. A third has dropped out by then.
        let samples = [vec![1.0, 1.0, 1.0, 2.0, 2.0], vec![1.0, 1.0, 2.0, 2.0, 2.0], vec![3.0, 3.0]];
        let times = typical_times(&samples, &[0, 1]);
        assert!(
            (times[1] / times[0] - 1.0).abs() < 1e-9 && (times[2] / times[0] - 3.0).abs() < 1e-9,
            "{times:?}"
        );
    }
}
