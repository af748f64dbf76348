//! Survivors that go on.

use std::time::Duration;

use oxcl::{Cause, Communicator, Error};
use oxcl_testkit::{Network, Running, Signal, Suite};

use crate::absence::{dead, lose};
use crate::{SHORT, Test, os, sleep, state, sum, test, until_it_fails, verdict};

pub fn tests() -> Vec<Test> {
    vec![
        test!(5 => survivors_go_on_until_one_is_left, victims: &[0, 1, 2, 4]),
        test!(6 => survivors_agree_though_another_dies_meanwhile, victims: &[0, 3]),
        test!(3 => after_a_mismatch_all_go_on),
        test!(4 => a_woken_rank_cannot_join, victims: &[0, 1, 2, 3], peer_timeout: Some(SHORT), afterwards: wake),
        test!(4 => half_of_the_ranks_need_an_explicit_list, victims: &[1, 2], peer_timeout: Some(SHORT)),
        test!(3 => a_rank_that_does_not_shrink_in_time_is_dropped),
        test!(4 => a_rank_that_shrinks_alone_does_not_stop_the_others),
        test!(4 => a_majority_that_wakes_goes_on, peer_timeout: Some(SHORT), meanwhile: wake_the_majority),
        test!(2 => a_subgroup_that_only_one_rank_made_does_not_part_the_survivors),
        test!(3 => an_abort_ends_a_shrink, victims: &[1, 2]),
    ]
}

pub fn register(suite: &mut Suite) {
    suite.scenario("partition", |_| partition(Communicator::from_env().unwrap()));
    suite.test_if("only_the_larger_side_of_a_cut_network_goes_on", Network::possible, || {
        let network = Network::new(2).connect("eth0", |host| format!("10.77.0.{}/24", host + 1));
        let job = network.job("partition", &[0, 0, 1, 1, 1], "10.77.0.1");
        let mut running = job.env("OXCL_PEER_TIMEOUT", SHORT.as_secs()).spawn();
        (0..5).for_each(|rank| running.expect(rank, "running"));
        network.shell(0, "ip link set eth0 down");
        crate::survivors_agree(&mut running, 5, &[0, 1]);
        crate::survivors_agree(&mut running, 2, &[]);
    });
}

fn partition(comm: Communicator) {
    sum(&comm, 1000).unwrap();
    println!("running");
    let cause = verdict(until_it_fails(|| sum(&comm, 1000).map(|()| sleep(5))));
    if comm.rank() < 2 {
        assert!(matches!(cause, Cause::Silent { ranks, .. } if ranks == [2, 3, 4]));
        assert_eq!(refusal(comm.shrink(), "no majority").iter().filter(|&&rank| rank >= 2).count(), 3);
    } else {
        assert!(matches!(cause, Cause::Silent { ranks, .. } if ranks == [0, 1]));
        let comm = comm.shrink().unwrap();
        assert_eq!(comm.former_ranks(), Some(&[2, 3, 4][..]));
        sum(&comm, 1000).unwrap();
    }
}

#[track_caller]
fn refusal(outcome: oxcl::Result<Communicator>, words: &str) -> Vec<usize> {
    match outcome {
        Err(Error::Startup { message, ranks }) if message.contains(words) => ranks,
        other => panic!("expected {words:?}, not {other:?}"),
    }
}

fn survivors_go_on_until_one_is_left(mut comm: Communicator) {
    assert_eq!(comm.former_ranks(), None);
    for victim in [2, 0, 2, 0] {
        assert_eq!(verdict(lose(&comm, victim, 1000)), dead(victim));
        let survivors: Vec<_> = (0..comm.world_size()).filter(|&rank| rank != victim).collect();
        let next = comm.shrink().unwrap();
        assert_eq!((next.former_ranks(), survivors[next.rank()]), (Some(&survivors[..]), comm.rank()));
        assert!(matches!(comm.shrink(), Err(Error::InvalidArgument { .. })));
        comm = next;
    }
    sum(&comm, 1000).unwrap();
    comm.close().unwrap();
}

fn survivors_agree_though_another_dies_meanwhile(comm: Communicator) {
    assert_eq!(verdict(lose(&comm, 3, 1000)), dead(3));
    if comm.rank() == 0 {
        sleep(200);
        os::die();
    }
    let comm = comm.shrink().unwrap();
    assert_eq!(comm.former_ranks(), Some(&[1, 2, 4, 5][..]));
    sum(&comm, 1000).unwrap();
}

fn after_a_mismatch_all_go_on(comm: Communicator) {
    assert!(matches!(verdict(sum(&comm, 1 + comm.rank() / 2)), Cause::Mismatch { .. }));
    let comm = comm.shrink().unwrap();
    assert_eq!(comm.world_size(), 3);
    sum(&comm, 1).unwrap();
}

fn freeze_in_a_call(comm: &Communicator, frozen: &[usize]) -> Cause {
    sum(comm, 1).unwrap();
    if frozen.contains(&comm.rank()) {
        os::after(Duration::from_millis(300), os::freeze);
    }
    verdict(until_it_fails(|| sum(comm, 100_000).map(|()| sleep(1))))
}

/// The survivors check their sums for as long as the test lets them run.
fn a_woken_rank_cannot_join(comm: Communicator) {
    assert_eq!(freeze_in_a_call(&comm, &[2]), Cause::Silent { ranks: vec![2], waited: SHORT });
    if comm.rank() == 2 {
        assert_eq!(refusal(comm.shrink_to(&[2]), "go on without it"), [2]);
        assert_eq!(refusal(comm.shrink(), "go on without it"), [2]);
        return println!("refused");
    }
    let comm = comm.shrink().unwrap();
    assert_eq!(comm.former_ranks(), Some(&[0, 1, 3][..]));
    for round in 0.. {
        sum(&comm, 100_000).unwrap();
        state(format!("sum {round}"));
        sleep(5);
    }
}

fn wake(running: &mut Running) {
    running.expect(0, "sum 1");
    running.signal(2, Signal::CONT);
    running.expect(2, "refused");
    let later = format!("sum {}", running.output(0).lines().count() + 5);
    [0, 1, 3].into_iter().for_each(|rank| running.expect(rank, &later));
}

/// To ranks 0 and 3, this looks like a network that is cut in two.
fn half_of_the_ranks_need_an_explicit_list(comm: Communicator) {
    assert!(matches!(freeze_in_a_call(&comm, &[1, 2]), Cause::Silent { .. }));
    refusal(comm.shrink(), "no majority");
    assert!(matches!(comm.shrink_to(&[0, 3, 4]), Err(Error::InvalidArgument { .. })));
    let next = comm.shrink_to(&[3, 0]).unwrap();
    assert_eq!((next.former_ranks(), next.rank() == 0), (Some(&[3, 0][..]), comm.rank() == 3));
    sum(&next, 1000).unwrap();
}

fn a_rank_that_does_not_shrink_in_time_is_dropped(world: Communicator) {
    let comm = Communicator::builder().timeout(SHORT);
    world.barrier().unwrap();
    let comm = comm.build().unwrap();
    if comm.rank() != 1 {
        let comm = comm.shrink().unwrap();
        assert_eq!(comm.former_ranks(), Some(&[0, 2][..]));
        sum(&comm, 8).unwrap();
    }
    world.barrier().unwrap();
    if comm.rank() == 1 {
        refusal(comm.shrink(), "go on without it");
    }
}

fn a_rank_that_shrinks_alone_does_not_stop_the_others(world: Communicator) {
    let comm = Communicator::builder().timeout(SHORT);
    world.barrier().unwrap();
    let comm = comm.build().unwrap();
    if comm.rank() == 0 {
        assert_eq!(refusal(comm.shrink(), "no majority"), [1, 2, 3]);
    }
    world.barrier().unwrap();
    if comm.rank() > 0 {
        let comm = comm.shrink().unwrap();
        assert_eq!(comm.former_ranks(), Some(&[1, 2, 3][..]));
        sum(&comm, 8).unwrap();
    }
    world.barrier().unwrap();
}

fn a_majority_that_wakes_goes_on(comm: Communicator) {
    comm.barrier().unwrap();
    if comm.rank() == 0 {
        assert!(crate::idle(&comm).is_err());
        assert_eq!(refusal(comm.shrink(), "no majority"), [1, 2, 3]);
        return println!("refused");
    }
    sleep(500);
    os::freeze();
    assert!(matches!(crate::idle(&comm).unwrap_err().cause(), Some(Cause::Silent { .. })));
    let comm = comm.shrink().unwrap();
    assert_eq!(comm.former_ranks(), Some(&[1, 2, 3][..]));
    sum(&comm, 8).unwrap();
}

fn wake_the_majority(running: &mut Running) {
    running.expect(0, "refused");
    (1..4).for_each(|rank| running.signal(rank, Signal::CONT));
}

fn a_subgroup_that_only_one_rank_made_does_not_part_the_survivors(comm: Communicator) {
    let _subgroup = if comm.rank() == 0 {
        let subgroup = comm.subgroup(&[0, 1]).unwrap();
        comm.abort("enough");
        Some(subgroup)
    } else {
        assert!(crate::idle(&comm).is_err() && comm.subgroup(&[0, 1]).is_err());
        None
    };
    sum(&comm.shrink_to(&[0, 1]).unwrap(), 8).unwrap();
}

fn an_abort_ends_a_shrink(comm: Communicator) {
    if comm.rank() > 0 {
        os::hang();
    }
    std::thread::scope(|scope| {
        let shrinking = scope.spawn(|| refusal(comm.shrink(), "aborted"));
        while !shrinking.is_finished() {
            sleep(100);
            comm.abort("enough");
        }
    });
}
