use oxcl_core::Algorithm::{self, *};
use oxcl_core::CallKind::{self, *};

use super::{build_all, one_host, pattern};
use crate::{
    Action, Form, Operand, Pattern, Place, Problem, Round, Schedule, Source, Topology, check, supports,
};

/// What the checker says of four ranks' schedules after `damage`.
fn verdict(kind: CallKind, algorithm: Algorithm, damage: impl FnOnce(&mut Vec<Schedule>)) -> Problem {
    let (pattern, topology) = (pattern(kind, algorithm), one_host(4));
    let mut schedules = build_all(pattern, &topology);
    damage(&mut schedules);
    check(pattern, &topology, &schedules).expect_err("the damage went unnoticed").problem
}

fn on_all(damage: impl Fn(&mut Schedule)) -> impl FnOnce(&mut Vec<Schedule>) {
    move |schedules| schedules.iter_mut().for_each(damage)
}

const OWN_INPUT: Operand = Operand { source: Source::Local(Place::Input), form: Form::Raw };

#[test]
fn no_send_step_or_input_of_any_schedule_can_go_missing() {
    let topology = Topology::from_labels([0, 1, 0, 1, 0]);
    let patterns =
        CallKind::ALL.iter().flat_map(|&kind| Algorithm::ALL.iter().map(move |&by| pattern(kind, by)));
    for pattern in patterns.filter(|&pattern| supports(pattern, &topology)) {
        let whole = build_all(pattern, &topology);
        for (rank, schedule) in whole.iter().enumerate() {
            for (index, round) in schedule.rounds.iter().enumerate() {
                let rejects = |damage: &dyn Fn(&mut Round)| {
                    let mut schedules = whole.clone();
                    damage(&mut schedules[rank].rounds[index]);
                    assert!(check(pattern, &topology, &schedules).is_err(), "{pattern:?} {rank} {index}");
                };
                for send in 0..round.sends.len() {
                    rejects(&|round| _ = round.sends.remove(send));
                    rejects(&|round| round.sends[send].block += 1);
                }
                for step in 0..round.steps.len() {
                    rejects(&|round| _ = round.steps.remove(step));
                    rejects(&|round| round.steps[step].block += 1);
                    for input in 0..round.steps[step].inputs.len() {
                        rejects(&|round| _ = round.steps[step].inputs.remove(input));
                    }
                }
            }
        }
    }
}

#[test]
fn a_contribution_lost_or_doubled() {
    let lost = verdict(Reduce, OneShot, |all| {
        all[3].rounds[0].sends.clear();
        all[0].rounds[0].steps[0].inputs.pop();
    });
    let doubled = verdict(AllReduce, OneShot, on_all(|one| one.rounds[0].steps[0].inputs.push(OWN_INPUT)));
    let never_written = verdict(AllGather, Ring, |all| _ = all[2].rounds[0].steps.remove(0));
    assert_eq!([lost, doubled, never_written], [Problem::Result; 3]);
}

#[test]
fn another_order_is_noticed() {
    let swap = |one: &mut Schedule| one.rounds[0].steps[0].inputs.swap(1, 2);
    assert_eq!(verdict(AllReduce, OneShot, |all| swap(&mut all[1])), Problem::Disagreement);

    let pattern = pattern(AllReduce, OneShot);
    let mut schedules = build_all(pattern, &one_host(4));
    let in_order =
        |topology, schedules: &[Schedule]| check(pattern, &topology, schedules).unwrap().keeps_order;
    assert!(in_order(one_host(4), &schedules));
    assert!(!in_order(Topology::from_labels([0, 1, 0, 1]), &schedules));
    schedules.iter_mut().for_each(swap);
    assert!(!in_order(one_host(4), &schedules));
    assert!(in_order(Topology::from_labels([0, 1, 0, 1]), &schedules));
}

#[test]
fn forms_that_disagree() {
    assert_eq!(verdict(AllReduce, Ring, |all| all[1].rounds[1].sends[0].form = Form::Raw), Problem::Form);
    assert_eq!(
        verdict(Reduce, OneShot, |all| all[0].rounds[0].steps[0].inputs[1].form = Form::Partial),
        Problem::Form
    );
    assert_eq!(
        verdict(Reduce, OneShot, |all| all[0].rounds[0].steps[0].action = Action::Accumulate),
        Problem::Form
    );
    assert_eq!(
        verdict(Broadcast, Tree, |all| all[2].rounds[0].steps[0].action = Action::Finish),
        Problem::Form
    );
    // An average would be divided twice.
    let finished_twice = verdict(AllReduce, TwoShot, |all| all[0].rounds[1].steps[0].action = Action::Finish);
    assert_eq!(finished_twice, Problem::Form);
    // The narrow result would overwrite the wide value that it is made from.
    let narrowed_in_place = verdict(Reduce, Tree, |all| all[0].rounds[1].steps[0].into = Place::Scratch(0));
    assert_eq!(narrowed_in_place, Problem::Form);
}

#[test]
fn lengths_that_disagree_or_are_unknown() {
    assert_eq!(
        verdict(ReduceScatter, HalvingDoubling, |all| all[0].rounds[0].sends.swap(0, 1)),
        Problem::Length
    );
    assert_eq!(verdict(AllToAll, OneShot, |all| all[0].rounds[0].sends[0].block = 2), Problem::Length);
    for kind in [Gather, Scatter] {
        let (even, topology) = (pattern(kind, Tree), one_host(4));
        let flaw =
            check(Pattern { pairwise: true, ..even }, &topology, &build_all(even, &topology)).unwrap_err();
        assert_eq!((flaw.rank, flaw.problem), (2, Problem::Length));
    }
}

#[test]
fn a_message_in_the_wrong_round() {
    let early = verdict(Reduce, Tree, |all| all[1].rounds.swap(0, 1));
    assert_eq!(early, Problem::Unmatched);
    assert_eq!(verdict(Scatter, OneShot, |all| all[3].rounds[0].steps.clear()), Problem::Unmatched);
}

#[test]
fn two_ranks_that_each_wait_to_send() {
    // Two blocks exchanged in one round: each first step waits until the second message is in the link,
    // which the other's first step has yet to empty.
    let (pattern, topology) = (pattern(AllReduce, OneShot), one_host(2));
    let mut schedules = build_all(pattern, &topology);
    for schedule in &mut schedules {
        let mut second = schedule.rounds[0].clone();
        (second.sends[0].block, second.steps[0].block) = (1, 1);
        schedule.rounds.push(second);
        (schedule.blocks, schedule.bounds.messages, schedule.bounds.values) = (2, 2, 2);
    }
    assert!(check(pattern, &topology, &schedules).is_ok());
    for schedule in &mut schedules {
        let second = schedule.rounds.pop().unwrap();
        schedule.rounds[0].sends.extend(second.sends);
        schedule.rounds[0].steps.extend(second.steps);
    }
    let flaw = check(pattern, &topology, &schedules).unwrap_err();
    assert_eq!((flaw.problem, flaw.to_string().as_str()), (Problem::Deadlock, "rank 0, round 0: deadlock"));
}

#[test]
fn right_only_out_of_place() {
    // One peer a round: by the last round, the block to send has been received over.
    let one_by_one = on_all(|one| {
        let Round { sends, mut steps } = one.rounds.remove(0);
        one.rounds.push(Round { sends: Vec::new(), steps: vec![steps.remove(0)] });
        one.rounds.extend(
            sends.into_iter().zip(steps).map(|(send, step)| Round { sends: vec![send], steps: vec![step] }),
        );
    });
    assert_eq!(verdict(AllToAll, OneShot, one_by_one), Problem::InPlace);
}

#[test]
fn places_that_are_not_there() {
    assert_eq!(
        verdict(AllReduce, OneShot, |all| all[0].rounds[0].steps[0].into = Place::Input),
        Problem::Place
    );
    assert_eq!(
        verdict(Reduce, TwoShot, |all| all[1].rounds[0].steps[0].into = Place::Output),
        Problem::Place
    );
    assert_eq!(verdict(AllGather, Ring, |all| all[1].rounds[1].sends[0].from = Place::Input), Problem::Place);
    assert_eq!(verdict(Scatter, Tree, |all| all[2].rounds[1].sends[0].from = Place::Input), Problem::Place);
    let only_in_place = verdict(AllGather, Ring, |all| all[0].rounds[0].sends[0].from = Place::Output);
    assert_eq!(only_in_place, Problem::Unset);
}

#[test]
fn bad_peers() {
    for peer in [0, 4] {
        assert_eq!(verdict(Broadcast, OneShot, |all| all[0].rounds[0].sends[0].to = peer), Problem::Peer);
    }
    assert_eq!(
        verdict(Reduce, OneShot, |all| all[0].rounds[0].steps[0].inputs[2].source = Source::Peer(1)),
        Problem::Peer
    );
}

#[test]
fn bounds_that_do_not_hold_or_differ() {
    let damages: [fn(&mut Schedule); 5] = [
        |one| one.bounds.scratch -= 1,
        |one| one.bounds.peers -= 1,
        |one| one.bounds.messages -= 1,
        |one| one.bounds.values -= 1,
        |one| one.bounds.sends_partials = false,
    ];
    for damage in damages {
        assert_eq!(verdict(AllReduce, HalvingDoubling, on_all(damage)), Problem::Bounds);
    }
    assert_eq!(verdict(AllReduce, Ring, |all| all[3].bounds.scratch += 1), Problem::Shape);
    assert_eq!(verdict(AllReduce, Ring, |all| all[3].rounds.push(Round::default())), Problem::Shape);
    assert_eq!(verdict(AllReduce, Ring, |all| _ = all.pop()), Problem::Shape);
}
