use oxcl_core::{Algorithm, CallKind};

use super::{build_all, one_host, pattern};
use crate::{Action, Form, Pattern, Place, Source, Topology, build, check, keeps_order, supports};

/// Proves every algorithm for every call at this placement, for each of `roots`.
fn prove(topology: &Topology, roots: &[u32]) {
    for &kind in CallKind::ALL {
        for &algorithm in Algorithm::ALL {
            let even = pattern(kind, algorithm);
            if !supports(even, topology) {
                assert_eq!(build(even, topology, 0), None);
            } else if kind == CallKind::Barrier {
                let rank = topology.ranks() / 2;
                assert_eq!(
                    build(even, topology, rank),
                    build(pattern(CallKind::AllReduce, algorithm), topology, rank)
                );
            } else {
                // What is right when only pairs know a length is right when all do.
                let pairwise = matches!(kind, CallKind::AllToAll | CallKind::Gather | CallKind::Scatter)
                    && algorithm == Algorithm::OneShot;
                let roots = if kind.has_root() { roots } else { &[0] };
                let kept = roots
                    .iter()
                    .filter(|&&root| prove_one(Pattern { root, pairwise, ..even }, topology))
                    .count();
                assert_eq!(kept == roots.len(), keeps_order(even, topology), "{even:?} {topology:?}");
            }
        }
    }
}

fn prove_one(pattern: Pattern, topology: &Topology) -> bool {
    let schedules = build_all(pattern, topology);
    let context = || format!("{pattern:?} on {:?}", topology.hosts());
    let proof = check(pattern, topology, &schedules).unwrap_or_else(|flaw| panic!("{}: {flaw}", context()));
    // Loose bounds would shorten the tiles.
    let (bounds, used) = (schedules[0].bounds, proof.used);
    let slack =
        if topology.hosts().iter().all(|host| host.len() == topology.most_on_a_host()) { 2 } else { 4 };
    let pairs = [
        (bounds.scratch, used.scratch),
        (bounds.peers, used.peers),
        (bounds.messages, used.messages),
        (bounds.values, used.values),
    ];
    let tight = pairs.iter().all(|&(bound, used)| bound <= slack * used + 2);
    assert!(tight, "{}: {bounds:?} for {used:?}", context());
    proof.keeps_order
}

/// Hosts of unequal sizes, with their ranks mixed.
fn scattered(ranks: usize, seed: u64) -> Topology {
    let mut random = fastrand::Rng::with_seed(seed);
    let hosts = random.usize(2..=ranks.max(2));
    Topology::from_labels((0..ranks).map(|_| random.usize(..hosts).min(random.usize(..hosts))))
}

#[test]
fn every_placement_and_root_of_up_to_six_ranks() {
    fn extend(labels: &mut Vec<usize>) {
        prove(&Topology::from_labels(&*labels), &(0..labels.len() as u32).collect::<Vec<_>>());
        if labels.len() < 6 {
            for host in 0..=labels.iter().max().unwrap() + 1 {
                labels.push(host);
                extend(labels);
                labels.pop();
            }
        }
    }
    extend(&mut vec![0]);
}

#[test]
fn one_host_of_up_to_64_ranks() {
    for ranks in 7..=64 {
        prove(&one_host(ranks as usize), &[0, ranks / 3, ranks - 1]);
    }
}

#[test]
fn several_hosts_of_up_to_64_ranks() {
    for ranks in 7..=64 {
        let width = 1 + ranks % 9;
        let regular = match ranks % 2 {
            0 => Topology::from_labels((0..ranks).map(|rank| rank / width)),
            _ => Topology::from_labels((0..ranks).map(|rank| rank % (width + 1))),
        };
        prove(&regular, &[0, ranks - 1]);
        prove(&scattered(ranks as usize, ranks.into()), &[ranks / 2, ranks - 2]);
    }
}

#[test]
fn larger_counts() {
    prove(&one_host(129), &[128]);
    prove(&Topology::from_labels(0..100), &[37]);
    prove(&Topology::from_labels((0..256).map(|rank| rank / 8)), &[77]);
    prove(&scattered(150, 1), &[149]);
}

#[test]
fn the_barrier_hears_from_every_rank() {
    let topology = scattered(11, 3);
    for &algorithm in Algorithm::ALL {
        let barrier = pattern(CallKind::Barrier, algorithm);
        if supports(barrier, &topology) {
            assert_eq!(prove_one(barrier, &topology), keeps_order(barrier, &topology));
        }
    }
}

#[test]
fn two_ranks_all_reduce_with_one_send_and_one_step() {
    for topology in [one_host(2), Topology::from_labels(0..2)] {
        for schedule in build_all(pattern(CallKind::AllReduce, Algorithm::OneShot), &topology) {
            let [round] = &schedule.rounds[..] else { panic!("{schedule:?}") };
            assert_eq!((round.sends.len(), round.steps.len(), schedule.bounds.scratch), (1, 1, 0));
            assert_eq!((round.sends[0].form, round.steps[0].action), (Form::Raw, Action::Finish));
        }
    }
}

#[test]
fn an_input_travels_narrow_and_an_average_divides_once() {
    let topology = scattered(13, 5);
    for &algorithm in Algorithm::ALL {
        let pattern = pattern(CallKind::ReduceScatter, algorithm);
        for schedule in (0..13).filter_map(|rank| build(pattern, &topology, rank)) {
            let steps = || schedule.rounds.iter().flat_map(|round| &round.steps);
            assert!(steps().all(|step| step.inputs.len() > 1), "{algorithm} widens a lone input");
            let finishes: Vec<_> = steps().filter(|step| step.action == Action::Finish).collect();
            assert!(matches!(finishes[..], [step] if step.into == Place::Output), "{algorithm}");
        }
    }
}

#[test]
fn ranks_start_with_different_peers() {
    for kind in [CallKind::AllReduce, CallKind::AllGather, CallKind::ReduceScatter, CallKind::AllToAll] {
        for schedule in build_all(pattern(kind, Algorithm::OneShot), &one_host(5)) {
            assert_eq!(schedule.rounds[0].sends[0].to, (schedule.rank + 1) % 5);
            if !kind.reduces() {
                assert_eq!(
                    schedule.rounds[0].steps[1].inputs[0].source,
                    Source::Peer((schedule.rank + 4) % 5)
                );
            }
        }
    }
}

#[test]
fn what_cannot_be_done_has_no_schedule() {
    let (topology, gather) = (one_host(4), pattern(CallKind::Gather, Algorithm::Tree));
    assert!(build(gather, &topology, 3).is_some());
    assert_eq!(build(gather, &topology, 4), None);
    assert_eq!(build(Pattern { root: 4, ..gather }, &topology, 0), None);
    assert_eq!(build(Pattern { pairwise: true, ..gather }, &topology, 0), None);
    assert_eq!(build(pattern(CallKind::Send, Algorithm::OneShot), &topology, 0), None);
    assert!(!supports(pattern(CallKind::AllReduce, Algorithm::OneShot), &one_host(0)));
}
