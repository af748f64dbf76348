//! Ranks that are dead, silent or late, links that are cut, and aborts.

use std::time::{Duration, Instant};

use oxcl::{Call, Cause, Communicator, ReduceOp, Result};
use oxcl_testkit::{Job, Running, Signal, Suite};

use crate::{SHORT, Test, idle, os, sleep, sum, survivors_agree, test, until_it_fails, verdict};

pub fn tests() -> Vec<Test> {
    vec![
        test!(4 => a_death_in_a_large_call_is_named, victims: &[2]),
        test!(12 => a_death_is_named_by_ranks_that_exit_at_once, victims: &[7]),
        test!(4 => a_death_is_named_while_another_rank_is_late, victims: &[3]),
        test!(3 => a_death_is_named_to_ranks_that_only_poll, victims: &[2]),
        test!(4 => a_death_ends_sends_and_receives, victims: &[2]),
        test!(3 => a_death_ends_a_receive_from_any_rank, victims: &[2]),
        test!(4 => a_frozen_rank_is_silent, victims: &[2], peer_timeout: Some(SHORT)),
        test!(4 => frozen_ranks_are_silent_when_the_call_runs_out_first, victims: &[0, 2]),
        test!(3 => a_frozen_job_blames_nobody, peer_timeout: Some(SHORT), meanwhile: freeze_all),
        test!(8 => all_late_ranks_are_listed),
        test!(8 => ranks_that_have_not_made_the_subgroup_are_late),
        test!(3 => a_late_sender_is_named),
        test!(3 => a_slow_rank_is_no_fault_and_costs_the_others_little, peer_timeout: Some(SHORT)),
        test!(2 => a_cut_link_is_no_death),
        test!(2 => a_watchdog_link_may_be_cut_again_and_again),
        test!(3 => a_death_before_the_first_word_is_named_to_ranks_that_only_poll, victims: &[2]),
        test!(6 => an_abort_spreads),
        test!(4 => aborts_end_calls_that_wait_for_a_frozen_rank, victims: &[0]),
        test!(3 => a_drop_while_unwinding_ends_unfinished_calls),
    ]
}

pub fn register(suite: &mut Suite) {
    suite.scenario("host_of_the_store", |_| {
        let address = std::env::var("TEST_ADDRESS").unwrap();
        let comm = Communicator::builder().address(address).build().unwrap();
        assert_eq!(verdict(lose(&comm, 0, 16)), dead(0));
        let comm = comm.shrink().unwrap();
        sum(&comm, 16).unwrap();
        assert_eq!(comm.former_ranks(), Some(&[1, 2, 3][..]));
    });
    suite.test("rank_0_dies_with_the_store", || {
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let job = Job::new("host_of_the_store", 4).env("TEST_ADDRESS", address);
        survivors_agree(&mut job.env("TORCHELASTIC_USE_AGENT_STORE", "False").spawn(), 4, &[0]);
    });
}

pub fn dead(rank: usize) -> Cause {
    Cause::Dead { ranks: vec![rank] }
}

/// All-reduces `len` elements over and over, while `victim` is killed.
pub fn lose(comm: &Communicator, victim: usize, len: usize) -> Result<()> {
    sum(comm, 1)?;
    if comm.rank() == victim {
        os::after(Duration::from_millis(30), || os::die());
    }
    until_it_fails(|| sum(comm, len))
}

fn a_death_in_a_large_call_is_named(comm: Communicator) {
    assert_eq!(verdict(lose(&comm, 2, 4 << 20)), dead(2));
    let mut data = [1.0f32];
    assert_eq!(verdict(comm.all_reduce(&mut data, ReduceOp::Sum)), dead(2));
    assert_eq!(verdict(comm.send(&data, 0, 0)), dead(2));
    assert_eq!((verdict(comm.close()), data), (dead(2), [1.0]));
}

fn a_death_is_named_by_ranks_that_exit_at_once(comm: Communicator) {
    assert_eq!(verdict(lose(&comm, 7, 1000)), dead(7));
    os::exit_abruptly();
}

/// The ranks in the call wait for rank 0, so none of them is looking at its link to rank 3.
fn a_death_is_named_while_another_rank_is_late(comm: Communicator) {
    let outcome = comm.barrier().and_then(|()| match comm.rank() {
        0 => comm.recv(&mut [0u8], 1, 0),
        3 => {
            os::after(Duration::from_millis(200), || os::die());
            sum(&comm, 1)
        }
        _ => sum(&comm, 1),
    });
    assert_eq!(verdict(outcome), dead(3));
}

/// Lets the watchdogs' links open, and kills `victim` between calls.
fn lose_while_idle(comm: &Communicator, victim: usize) -> Result<()> {
    comm.barrier()?;
    if comm.rank() == victim {
        sleep(500);
        os::die();
    }
    Ok(())
}

fn a_death_is_named_to_ranks_that_only_poll(comm: Communicator) {
    assert_eq!(verdict(lose_while_idle(&comm, 2).and_then(|()| idle(&comm))), dead(2));
}

fn a_death_ends_sends_and_receives(comm: Communicator) {
    let outcome = lose_while_idle(&comm, 2).and_then(|()| match comm.rank() {
        0 => comm.send(&vec![0u8; 1 << 20], 2, 0),
        1 => comm.recv(&mut [0u8], 2, 0),
        _ => comm.start(Call::recv([0u8], 0, 0)).wait().1.map(drop),
    });
    assert_eq!(verdict(outcome), dead(2));
}

fn a_death_ends_a_receive_from_any_rank(comm: Communicator) {
    assert_eq!(verdict(lose_while_idle(&comm, 2).and_then(|()| comm.recv_any(&mut [0u8], 0))), dead(2));
}

fn a_frozen_rank_is_silent(comm: Communicator) {
    sum(&comm, 1).unwrap();
    if comm.rank() == 2 {
        os::after(Duration::from_millis(30), os::freeze);
    }
    let cause = verdict(until_it_fails(|| sum(&comm, 1 << 20)));
    assert_eq!(cause, Cause::Silent { ranks: vec![2], waited: SHORT });
}

fn impatient_barrier(comm: &Communicator) -> Result<()> {
    comm.run(Call::barrier().timeout(SHORT)).map(drop)
}

fn frozen_ranks_are_silent_when_the_call_runs_out_first(comm: Communicator) {
    comm.barrier().unwrap();
    if comm.rank().is_multiple_of(2) {
        os::freeze();
    }
    assert!(matches!(verdict(impatient_barrier(&comm)), Cause::Silent { ranks, .. } if ranks == [0, 2]));
}

fn freeze_all(running: &mut Running) {
    (0..3).for_each(|rank| running.expect(rank, "running"));
    (0..3).for_each(|rank| running.signal(rank, Signal::STOP));
    std::thread::sleep(SHORT + SHORT / 4);
    for rank in 0..3 {
        running.signal(rank, Signal::CONT);
        sleep(50);
    }
}

/// As when a terminal or a scheduler suspends the job for longer than the peer timeout.
fn a_frozen_job_blames_nobody(comm: Communicator) {
    comm.barrier().unwrap();
    println!("running");
    let (mut longest_gap, mut last) = ([0.0], Instant::now());
    while longest_gap[0] < SHORT.as_secs_f64() {
        sleep(20);
        let now = Instant::now();
        longest_gap = [(now - std::mem::replace(&mut last, now)).as_secs_f64()];
        comm.all_reduce(&mut longest_gap, ReduceOp::Max).unwrap();
    }
    sleep(300);
    comm.close().unwrap();
}

fn all_late_ranks_are_listed(comm: Communicator) {
    (0..100).for_each(|_| sum(&comm, 8).unwrap());
    let start = Instant::now();
    let outcome = if [1, 4].contains(&comm.rank()) { impatient_barrier(&comm) } else { idle(&comm) };
    assert_eq!(verdict(outcome), Cause::Late { ranks: vec![0, 2, 3, 5, 6, 7], waited: SHORT });
    assert!(start.elapsed() > SHORT / 2);
}

fn ranks_that_have_not_made_the_subgroup_are_late(world: Communicator) {
    if [0, 3].contains(&world.rank()) {
        let comm = world.subgroup(&Vec::from_iter(0..8)).unwrap();
        let cause = impatient_barrier(&comm).unwrap_err().cause().cloned();
        assert_eq!(cause, Some(Cause::Late { ranks: vec![1, 2, 4, 5, 6, 7], waited: SHORT }));
    }
    world.barrier().unwrap();
}

fn a_late_sender_is_named(comm: Communicator) {
    let outcome = match comm.rank() {
        0 => comm.run(Call::recv(&mut [0u8], 2, 0).timeout(SHORT)).map(drop),
        _ => idle(&comm),
    };
    assert_eq!(verdict(outcome), Cause::Late { ranks: vec![2], waited: SHORT });
}

fn a_slow_rank_is_no_fault_and_costs_the_others_little(comm: Communicator) {
    sum(&comm, 1).unwrap();
    let (before, delay) = (os::cpu_time(), SHORT + SHORT / 4);
    if comm.rank() == 1 {
        std::thread::sleep(delay);
    }
    sum(&comm, 1).unwrap();
    assert!(os::cpu_time() - before < delay / 10, "a waiting rank does not sleep");
    comm.close().unwrap();
}

/// Both ranks live, so neither may take the other for dead and go on alone.
fn a_cut_link_is_no_death(comm: Communicator) {
    comm.barrier().unwrap();
    if comm.rank() == 1 {
        sleep(500);
        os::links().into_iter().for_each(os::cut);
        sleep(100);
    }
    let cause = verdict(until_it_fails(|| comm.barrier()));
    assert!(matches!(&cause, Cause::Broken { message, .. } if message.contains("was cut")), "{cause}");
    let comm = comm.shrink().unwrap();
    assert_eq!(comm.world_size(), 2);
    sum(&comm, 8).unwrap();
}

/// Before the first call, the only links are the watchdog's and the store's.
fn a_watchdog_link_may_be_cut_again_and_again(comm: Communicator) {
    if comm.rank() == 1 {
        for _ in 0..3 {
            sleep(700);
            os::links().into_iter().for_each(os::cut);
        }
    } else {
        sleep(2100);
    }
    sleep(1500);
    comm.check().unwrap();
    sum(&comm, 8).unwrap();
    comm.close().unwrap();
}

/// Rank 2 never makes the subgroup, so its watchdog there never speaks.
fn a_death_before_the_first_word_is_named_to_ranks_that_only_poll(world: Communicator) {
    let comm = (world.rank() < 2).then(|| world.subgroup(&[0, 1, 2]).unwrap());
    _ = lose_while_idle(&world, 2);
    assert_eq!(verdict(idle(&comm.unwrap())), dead(2));
}

fn an_abort_spreads(comm: Communicator) {
    let outcome = comm.barrier().and_then(|()| match comm.rank() {
        4 => {
            comm.abort("the loss is NaN");
            comm.check()
        }
        5 => comm.recv_any(&mut [0u8], 0).map(drop),
        _ => sum(&comm, 1),
    });
    assert_eq!(verdict(outcome), Cause::Aborted { rank: 4, reason: "the loss is NaN".to_owned() });
}

fn aborts_end_calls_that_wait_for_a_frozen_rank(world: Communicator) {
    let lists = [[0, 1, 2], [0, 2, 3]];
    let own = lists.iter().filter(|ranks| ranks.contains(&world.rank()));
    let groups: Vec<_> = own.map(|ranks| world.subgroup(ranks).unwrap()).collect();
    groups.iter().chain([&world]).for_each(|comm| comm.barrier().unwrap());
    if world.rank() == 0 {
        os::freeze();
    }
    std::thread::scope(|scope| {
        for group in &groups {
            let aborted = move || sum(group, 100).unwrap_err().cause().cloned();
            scope.spawn(move || {
                assert!(matches!(aborted(), Some(Cause::Aborted { reason, .. }) if reason == "enough"))
            });
        }
        if world.rank() == 2 {
            sleep(100);
            groups.iter().rev().chain(&groups).for_each(|group| group.abort("enough"));
        }
    });
}

fn a_drop_while_unwinding_ends_unfinished_calls(comm: Communicator) {
    let outcome = if comm.rank() == 1 {
        let pending = comm.start(Call::barrier());
        let unwinds = std::thread::spawn(move || {
            let _comm = comm;
            std::panic::resume_unwind(Box::new(()));
        });
        assert!(unwinds.join().is_err());
        pending.wait().1.map(drop)
    } else {
        comm.recv(&mut [0u8], 2 - comm.rank(), 0)
    };
    assert!(matches!(verdict(outcome), Cause::Aborted { rank: 1, reason } if reason.contains("dropped")));
}
