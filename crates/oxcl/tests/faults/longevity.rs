//! What programs do over a long life: fork, take signals, and make communicators without end.

use std::time::{Duration, Instant};

use oxcl::{Communicator, Error};

use crate::absence::{dead, lose};
use crate::{Test, os, sleep, sum, test, verdict};

pub fn tests() -> Vec<Test> {
    vec![
        test!(3 => a_forked_child_does_not_disturb_its_parent),
        test!(3 => a_forked_child_does_not_hide_a_death, victims: &[1]),
        test!(3 => signals_interrupt_nothing, victims: &[2]),
        test!(3 => communicators_come_and_go_without_growth),
        test!(32 => the_watchdog_keeps_few_links),
    ]
}

fn a_forked_child_does_not_disturb_its_parent(comm: Communicator) {
    let mut comm = Some(comm);
    for drops in [false, true] {
        sum(comm.as_ref().unwrap(), 1000).unwrap();
        let child = os::fork(|| {
            let inherited = comm.as_ref().unwrap();
            inherited.abort("from the child");
            for outcome in [inherited.barrier(), inherited.shrink().map(drop)] {
                assert!(
                    matches!(outcome, Err(Error::InvalidArgument { message }) if message.contains("fork"))
                );
            }
            drop(comm.take_if(|_| drops));
        });
        assert!(os::succeeds(child));
    }
    sleep(200);
    sum(comm.as_ref().unwrap(), 1000).unwrap();
    comm.unwrap().close().unwrap();
}

/// The child lives for as long as a survivor does, as a data loader's worker might.
fn a_forked_child_does_not_hide_a_death(comm: Communicator) {
    let mut survivor = [std::process::id()];
    comm.broadcast(&mut survivor, 0).unwrap();
    sum(&comm, 1000).unwrap();
    if comm.rank() == 1 {
        sleep(200);
        os::fork(|| {
            while std::fs::exists(format!("/proc/{}", survivor[0])).unwrap() {
                sleep(20);
            }
        });
    }
    assert_eq!(verdict(lose(&comm, 1, 1000)), dead(1));
}

fn signals_interrupt_nothing(world: Communicator) {
    os::start_interrupting();
    let comm = Communicator::from_env().unwrap();
    for round in 0..12 {
        sleep(if round % 3 == comm.rank() { 20 } else { 0 });
        sum(&comm, 1 << (3 * round / 2)).unwrap();
        let mut data = vec![round as u8; 100_000];
        match comm.rank() {
            0 => comm.send(&data, 1, 0).unwrap(),
            1 => comm.recv(&mut data, 0, 0).unwrap(),
            _ => {}
        }
    }
    comm.close().unwrap();
    assert_eq!(verdict(lose(&world, 2, 1000)), dead(2));
    sum(&world.shrink().unwrap(), 1000).unwrap();
}

/// Descriptors, threads and shared mappings.
fn holdings() -> [usize; 3] {
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
    [os::numbers_in("/proc/self/fd").len(), os::numbers_in("/proc/self/task").len(), mappings]
}

fn communicators_come_and_go_without_growth(world: Communicator) {
    sum(&world, 1000).unwrap();
    sleep(500);
    let before = holdings();
    for round in 0..120 {
        let comm = match round % 10 {
            0 => Communicator::from_env().unwrap(),
            1..5 => world.split(Some(0), 0).unwrap().unwrap(),
            _ => world.subgroup(&[2, 0, 1]).unwrap(),
        };
        match round % 4 {
            0 => sum(&comm, 1000).and_then(|()| comm.close()).unwrap(),
            1 => comm.start(oxcl::Call::barrier()).wait().1.map(drop).unwrap(),
            2 => sum(&comm.shrink().unwrap(), 1000).unwrap(),
            _ => drop(comm),
        }
    }
    let start = Instant::now();
    while holdings().iter().zip(before).any(|(now, before)| *now > before) {
        assert!(start.elapsed() < Duration::from_secs(30), "{before:?} grew to {:?}", holdings());
        sleep(20);
    }
    world.barrier().unwrap();
}

fn the_watchdog_keeps_few_links(comm: Communicator) {
    // Two at each of the distances 1, 2, 4 and 8, one at 16, and the store's.
    let start = Instant::now();
    while os::links().len() < 10 {
        assert!(start.elapsed() < Duration::from_secs(30), "{} links", os::links().len());
        sleep(50);
    }
    sleep(400);
    assert_eq!(os::links().len(), 10);
    // No rank leaves before all have counted.
    Communicator::from_env().unwrap();
    comm.close().unwrap();
}
