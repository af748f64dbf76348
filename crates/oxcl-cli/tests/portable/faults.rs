//! Ranks that die, leave, differ or are late.

use std::time::Duration;

use oxcl::{Cause, Communicator, Result};
use oxcl_testkit::Suite;

use crate::{job, on_ranks, sum};

pub fn register(suite: &mut Suite) {
    suite.scenario("killed", |_| outlive_rank_2(Communicator::from_env().unwrap()));
    suite.test("a_killed_rank_is_named_and_the_others_shrink", || {
        let mut running = job("killed", 4).spawn();
        (0..4).for_each(|rank| running.expect(rank, "running"));
        running.kill(2);
        [0, 1, 3].into_iter().for_each(|rank| running.expect(rank, "went on"));
    });
    on_ranks(suite, "a_mismatch_is_named", 3, a_mismatch_is_named);
    on_ranks(suite, "a_rank_that_has_closed_is_not_taken_for_dead", 3, |comm| {
        sum(&comm, 1).unwrap();
        if comm.rank() != 1 {
            assert_eq!(cause(sum(&comm, 1)), Cause::Closed { rank: 1 });
        }
    });
    suite.scenario("late", |_| wait_for_rank_1(Communicator::from_env().unwrap()));
    suite.test("a_late_rank_is_named", || drop(job("late", 3).run()));
}

#[track_caller]
fn cause(outcome: Result<()>) -> Cause {
    let error = outcome.expect_err("the failure went unnoticed");
    error.cause().unwrap_or_else(|| panic!("not a failure between ranks: {error}")).clone()
}

fn outlive_rank_2(comm: Communicator) {
    sum(&comm, 1).unwrap();
    println!("running");
    assert_eq!(cause((0..).try_for_each(|_: u64| sum(&comm, 1000))), Cause::Dead { ranks: vec![2] });
    let comm = comm.shrink().unwrap();
    assert_eq!(comm.former_ranks(), Some(&[0, 1, 3][..]));
    sum(&comm, 1000).unwrap();
    comm.close().unwrap();
    println!("went on");
}

fn a_mismatch_is_named(comm: Communicator) {
    let cause = cause(sum(&comm, if comm.rank() == 1 { 8 } else { 4 }));
    assert!(matches!(cause, Cause::Mismatch { .. }), "{cause}");
    assert!(["rank 1", "(8 x", "(4 x"].iter().all(|words| cause.to_string().contains(words)), "{cause}");
}

fn wait_for_rank_1(comm: Communicator) {
    sum(&comm, 1).unwrap();
    let outcome = match comm.rank() {
        1 => {
            (0..).try_for_each(|_: u64| comm.check().map(|()| std::thread::sleep(Duration::from_millis(20))))
        }
        _ => comm.run(oxcl::Call::barrier().timeout(Duration::from_secs(2))).map(drop),
    };
    let cause = cause(outcome);
    assert!(matches!(&cause, Cause::Late { ranks, .. } if ranks == &[1]), "{cause}");
}
