use oxcl_core::Algorithm::*;
use oxcl_core::CallKind::*;
use oxcl_core::DataType::{BF16, F32};

use super::*;

const SHM: Fabric = Fabric { device: false, shared_memory: true, crowding: 1 };
const TCP: Fabric = Fabric { shared_memory: false, ..SHM };
const CROWDED: Fabric = Fabric { crowding: 2, ..SHM };
const GPU: Fabric = Fabric { device: true, ..SHM };
const SHARED_GPU: Fabric = Fabric { crowding: 2, ..GPU };
const CROWDED_TCP: Fabric = Fabric { crowding: 2, ..TCP };
const FABRICS: [Fabric; 6] = [SHM, TCP, CROWDED, CROWDED_TCP, GPU, SHARED_GPU];
const KINDS: [CallKind; 9] =
    [AllReduce, Barrier, Reduce, Broadcast, AllGather, ReduceScatter, AllToAll, Gather, Scatter];
const MIB: usize = 1 << 20;

fn hosts(sizes: &[usize]) -> Topology {
    Topology::from_labels(sizes.iter().enumerate().flat_map(|(host, &size)| vec![host; size]))
}

fn each_call(mut test: impl FnMut(CallKind, usize, DataType, Fabric)) {
    for kind in KINDS {
        for fabric in FABRICS {
            for (bytes, dtype) in
                [(0, F32), (64 << 10, F32), (MIB, BF16), (256 * MIB, F32), (256 * MIB, BF16)]
            {
                test(kind, bytes, dtype, fabric);
            }
        }
    }
}

fn predict(
    kind: CallKind,
    algorithm: Algorithm,
    bytes: usize,
    dtype: DataType,
    topology: &Topology,
) -> Prediction {
    simulate(kind, bytes, dtype, topology, SHM)
        .into_iter()
        .find(|found| found.algorithm == algorithm)
        .unwrap()
}

#[test]
fn the_formulas_match_the_schedules_where_hosts_are_alike() {
    for sizes in [&[2][..], &[8], &[32], &[1; 8], &[4, 4], &[2; 8]] {
        let topology = hosts(sizes);
        each_call(|kind, bytes, dtype, fabric| {
            let formulas = Formulas::new(kind, bytes, dtype, &topology, fabric);
            for Prediction { algorithm, time_us, .. } in simulate(kind, bytes, dtype, &topology, fabric) {
                let ratio = formulas.time(algorithm) / time_us;
                assert!(
                    (ratio - 1.0).abs() < 0.01,
                    "{kind} {algorithm} {sizes:?} {bytes} {dtype} {fabric:?}: {ratio}"
                );
            }
        });
    }
}

#[test]
fn the_choice_is_close_to_the_best_simulated_anywhere() {
    for sizes in [&[3][..], &[7], &[17], &[24], &[1; 5], &[3, 3], &[1, 7], &[5, 2, 3], &[6; 3], &[4, 1, 1, 2]]
    {
        let topology = hosts(sizes);
        each_call(|kind, bytes, dtype, fabric| {
            let predictions = simulate(kind, bytes, dtype, &topology, fabric);
            for need_order in [false, true] {
                let chosen = choose(kind, false, bytes, dtype, need_order, &topology, fabric);
                let allowed = || predictions.iter().filter(|found| found.keeps_order || !need_order);
                let best = allowed().map(|found| found.time_us).fold(f64::INFINITY, f64::min);
                let ratio = allowed().find(|found| found.algorithm == chosen).unwrap().time_us / best;
                assert!(ratio < 1.25, "{kind} {chosen} {sizes:?} {bytes} {dtype} {fabric:?}: {ratio}");
            }
        });
    }
}

#[test]
fn two_ranks_take_a_second_shot_only_to_halve_their_additions() {
    for topology in [hosts(&[2]), hosts(&[1, 1])] {
        each_call(|kind, bytes, dtype, fabric| {
            let is_near = topology.hosts().len() == 1 && fabric.shared_memory && !fabric.device;
            let expected = if is_near && kind == AllReduce && bytes > 0 { TwoShot } else { OneShot };
            assert_eq!(choose(kind, false, bytes, dtype, false, &topology, fabric), expected);
            let predictions = simulate(kind, bytes, dtype, &topology, fabric);
            assert!(
                predictions.iter().all(|other| predictions[0].time_us <= other.time_us),
                "{predictions:?}"
            );
        });
    }
}

#[test]
fn the_usual_cases_get_the_usual_algorithms() {
    let pick =
        |kind, bytes, sizes: &[usize], fabric| choose(kind, false, bytes, F32, true, &hosts(sizes), fabric);
    assert_eq!(pick(AllReduce, 8, &[8], SHM), OneShot);
    assert_eq!(pick(AllReduce, 64 * MIB, &[8], SHM), TwoShot);
    assert_eq!(pick(AllReduce, 8, &[8], CROWDED), OneShot);
    assert_eq!(pick(AllReduce, 8, &[8], CROWDED_TCP), Tree);
    assert_eq!(pick(AllReduce, 64 * MIB, &[4, 4], SHM), TwoLevel);
    for kind in [AllReduce, Barrier, Broadcast, Reduce] {
        for fabric in [SHM, TCP, CROWDED] {
            assert_eq!(pick(kind, 8, &[128], fabric), Tree, "{kind} {fabric:?}");
        }
    }
    for kind in KINDS {
        for ranks in [3, 4, 8, 16, 64] {
            assert_eq!(pick(kind, 64 << 10, &[ranks], SHARED_GPU), OneShot, "{kind} {ranks}");
        }
    }
    assert_eq!(choose(Gather, true, 8, F32, true, &hosts(&[128]), SHM), OneShot);
}

#[test]
fn two_levels_send_the_buffer_between_two_hosts_about_once() {
    for topology in [hosts(&[4, 4]), Topology::from_labels([0, 1, 1, 0, 1, 0, 0, 1])] {
        let leaving = |kind, dtype| {
            predict(kind, TwoLevel, MIB, dtype, &topology).bytes_leaving_host as f64 / MIB as f64
        };
        let expected = [
            (AllReduce, 1.0, 1.5),
            (Reduce, 1.0, 1.5),
            (Broadcast, 1.0, 1.0),
            (ReduceScatter, 0.5, 1.0),
            (AllGather, 0.5, 0.5),
        ];
        for (kind, wide, narrow) in expected {
            assert_eq!((leaving(kind, F32), leaving(kind, BF16)), (wide, narrow), "{kind}");
        }
    }
}

#[test]
fn a_sample_of_ranks_answers_for_a_huge_job() {
    const RANKS: usize = 131_072;
    const BYTES: usize = 1 << 30;
    for per_host in [1, 8] {
        let topology = Topology::from_labels((0..RANKS).map(|rank| rank / per_host));
        let formulas = Formulas::new(AllReduce, BYTES, F32, &topology, SHM);
        let predictions = simulate(AllReduce, BYTES, F32, &topology, SHM);
        assert_eq!(predictions.len(), 6);
        for Prediction { algorithm, time_us, rounds, bytes_sent, .. } in predictions {
            let all_but_own = 2 * (BYTES - BYTES / RANKS);
            let expected = match algorithm {
                OneShot => (1, BYTES * (RANKS - 1)),
                Tree => (34, BYTES * 17),
                HalvingDoubling => (34, all_but_own),
                Ring => (2 * (RANKS - 1), all_but_own),
                TwoLevel if per_host > 1 => (4, all_but_own),
                _ => (2, all_but_own),
            };
            assert_eq!((rounds, bytes_sent as usize), expected, "{algorithm}");
            assert!((formulas.time(algorithm) / time_us - 1.0).abs() < 0.01, "{algorithm}");
        }
    }
}

#[test]
fn a_sample_of_ranks_agrees_with_the_formulas_for_every_call() {
    let topology = hosts(&[8; 32]);
    for kind in KINDS {
        let formulas = Formulas::new(kind, 16 * MIB, BF16, &topology, SHM);
        for Prediction { algorithm, time_us, .. } in simulate(kind, 16 * MIB, BF16, &topology, SHM) {
            let ratio = formulas.time(algorithm) / time_us;
            assert!((ratio - 1.0).abs() < 0.15, "{kind} {algorithm}: {ratio}");
        }
    }
}
