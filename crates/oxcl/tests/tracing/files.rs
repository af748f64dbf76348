//! What is written to the trace directory, and when.

use oxcl::trace::{self, CallState, Dump, Reason, Status, Waiting};
use oxcl::{Communicator, ReduceOp, training};
use oxcl_testkit::{Job, Suite};
use serde_json::Value;

use crate::{Folder, until, wait_for_go};

fn job(scenario: &str, ranks: usize, folder: &Folder) -> Job {
    Job::new(scenario, ranks).argument(folder.name()).env("OXCL_TRACE_DIR", folder.name())
}

fn asks(folder: &str) {
    let comm = Communicator::from_env().unwrap();
    comm.barrier().unwrap();
    if comm.rank() == 0 {
        assert_eq!(trace::write().unwrap(), std::path::Path::new(folder));
    }
    wait_for_go(folder);
    if comm.rank() == 1 {
        std::process::exit(0);
    }
}

fn every_rank_dumps_on_request_and_at_its_end() {
    let folder = Folder::new("request");
    let mut job = job("asks", 3, &folder).spawn();
    job.until("a dump of each rank", |_| folder.dumps().len() == 3);
    let first = folder.dumps();
    for (rank, dump) in first.iter().enumerate() {
        assert_eq!(
            (dump.rank, dump.world_size, dump.pid, dump.reason),
            (rank, 3, job.pid(rank), Reason::Request)
        );
        let state = &dump.communicators[0];
        assert_eq!(
            (state.id, state.hosts.len(), state.host()),
            (first[0].communicators[0].id, 3, &*dump.host)
        );
    }
    std::fs::write(folder.0.join("request"), "1").unwrap();
    job.until("new dumps", |_| folder.dumps().iter().zip(&first).all(|(new, old)| new.time > old.time));
    std::fs::write(folder.0.join("go"), "").unwrap();
    job.wait().iter().for_each(|rank| assert!(rank.status.success(), "{}", rank.output));
    let ends: Vec<_> =
        folder.dumps().iter().map(|dump| (dump.reason, dump.communicators[0].status)).collect();
    let closed = (Reason::Close, Status::Closed);
    assert_eq!(ends, [closed, (Reason::Exit, Status::Alive), closed]);
}

/// Rank 0 times out waiting for rank 1, in a group that rank 2 is not in. It never ends by itself.
fn fails(folder: &str) {
    training::set_job("a \"job\"").unwrap();
    training::set_step(3);
    let world = Communicator::from_env().unwrap();
    let pair = world.split((world.rank() < 2).then_some(0), 0).unwrap();
    pair.iter().for_each(|pair| pair.all_reduce(&mut [1.0f32; 8], ReduceOp::Sum).unwrap());
    if let Some(pair) = pair.as_ref().filter(|pair| pair.rank() == 0) {
        pair.run(oxcl::Call::barrier().timeout(std::time::Duration::from_millis(300))).unwrap_err();
        let written = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
        assert_eq!(written.filter(|name| name.to_string_lossy().starts_with("oxcl-0-")).count(), 1);
        println!("failed");
    }
    wait_for_go(folder);
}

fn a_failure_is_dumped_also_by_ranks_outside_communication() {
    let folder = Folder::new("failure");
    let mut job = job("fails", 3, &folder).spawn();
    job.expect(0, "failed");
    let is_settled =
        |dump: &Dump| dump.communicators[1].failure.as_ref().is_some_and(|failure| failure.settled);
    let dumps = until("the dumps", || {
        Some(folder.dumps()).filter(|all| all.len() == 3 && all[..2].iter().all(is_settled))
    });
    let [waiting, away] = [0, 1].map(|rank| &dumps[rank].communicators[1]);
    for state in [waiting, away] {
        let failure = state.failure.as_ref().unwrap();
        assert_eq!((state.status, &*failure.cause, &*failure.ranks), (Status::Failed, "late", &[1][..]));
    }
    assert_eq!((waiting.begun, away.begun, waiting.collectives[1].state), (2, 1, CallState::Failed));
    assert!(waiting.transfers.iter().any(|one| (one.peer, one.waiting) == (Some(1), Waiting::Peer)));
    assert_eq!((dumps[2].communicators[0].status, dumps[2].training.step), (Status::Alive, Some(3)));
}

/// Rank 0 waits for rank 1, with no timeout near.
fn stuck(folder: &str) {
    let comm = Communicator::from_env().unwrap();
    comm.barrier().unwrap();
    if comm.rank() == 1 {
        wait_for_go(folder);
    }
    comm.barrier().unwrap();
}

fn a_long_wait_is_dumped_by_every_rank_before_it_fails() {
    let folder = Folder::new("stuck");
    let mut job = job("stuck", 2, &folder).spawn();
    let dumps = until("the dumps", || Some(folder.dumps()).filter(|all| all.len() == 2));
    let [waiting, away] = [0, 1].map(|rank| &dumps[rank].communicators[0]);
    assert_eq!((dumps[0].reason, waiting.status, away.begun), (Reason::Slow, Status::Alive, 1));
    assert_eq!(waiting.collectives[1].state, CallState::Running);
    assert!(waiting.transfers.iter().any(|one| (one.peer, one.waiting) == (Some(1), Waiting::Peer)));
    std::fs::write(folder.0.join("go"), "").unwrap();
    job.until("their end", |job| (0..2).all(|rank| job.status(rank).is_some_and(|status| status.success())));
}

fn moves(folder: &str) {
    std::env::set_current_dir(folder).unwrap();
    let comm = Communicator::builder().hint("trace_dir", "traces").build().unwrap();
    let first = trace::write().unwrap();
    std::env::set_current_dir("traces").unwrap();
    let _later = comm.subgroup(&[0]).unwrap();
    assert_eq!(trace::write().unwrap(), first);
}

fn joins(_: &str) {
    if std::env::var("RANK").unwrap() != "2" {
        println!("{}", Communicator::from_env().unwrap_err());
    }
}

fn a_failed_start_up_is_dumped() {
    let folder = Folder::new("startup");
    job("joins", 3, &folder).env("OXCL_TIMEOUT", 3).run();
    let dumps = folder.dumps();
    assert_eq!(dumps.iter().map(|dump| dump.rank).collect::<Vec<_>>(), [0, 1]);
    let failure = dumps[0].startups[0].failure.as_ref().unwrap();
    assert!(failure.ranks.contains(&2) && dumps[0].launch == dumps[1].launch, "{dumps:?}");
}

fn a_waiting_start_up_is_in_the_monitor(_: &str) {
    let id = oxcl::UniqueId::generate_loopback().unwrap();
    let builder = |rank| Communicator::builder().rank(rank, 2).unique_id(id.clone()).name("both");
    let first = builder(0).start().unwrap();
    let waiting = until("the start-up", || trace::dump_all().startups.pop());
    assert_eq!(
        (waiting.rank, waiting.world_size, waiting.name.as_deref(), waiting.failure),
        (0, 2, Some("both"), None)
    );
    let _both = (builder(1).build().unwrap(), first.wait().unwrap());
    assert_eq!((trace::dump_all().startups.len(), trace::count()), (0, 2));
    assert!(trace::write().unwrap_err().to_string().contains("OXCL_TRACE_DIR"));
}

fn a_directory_that_cannot_be_made_is_refused() {
    let folder = Folder::new("refused");
    std::fs::write(folder.0.join("file"), "").unwrap();
    let output = Job::new("joins", 1).env("OXCL_TRACE_DIR", folder.name() + "/file/below").run();
    assert!(
        output[0].starts_with("OXCL_TRACE_DIR=") && output[0].contains("cannot make this directory"),
        "{output:?}"
    );
}

fn streams(_: &str) {
    let comm = Communicator::builder().hint("name", "two\nlines").build().unwrap();
    (0..3000).for_each(|_| comm.all_reduce(&mut [1i32], ReduceOp::Sum).unwrap());
}

fn every_call_is_streamed_once_or_counted_as_lost() {
    let folder = Folder::new("lines");
    job("streams", 1, &folder).env("OXCL_TRACE_FORMATS", "lines").run();
    let mut next = 0;
    for line in folder.read("jsonl").concat().lines().map(|line| serde_json::from_str::<Value>(line).unwrap())
    {
        assert_eq!(line["name"], "two\nlines");
        next += line["lost"].as_u64().unwrap_or_else(|| {
            assert!(line["seq"] == next && line["kind"] == "all-reduce" && line["state"] == "done", "{line}");
            1
        });
    }
    assert_eq!((next, folder.dumps().len()), (3000, 0));
}

/// The file is as version 0.1.0 wrote it, and must never be changed.
fn the_first_format_still_opens() {
    let stored = include_str!("dump-1.json");
    let dump = Dump::from_json(stored.as_bytes()).unwrap();
    let pair = &dump.communicators[1];
    assert_eq!(
        (dump.training.job.as_deref(), pair.failure.as_ref().map(|why| &*why.cause)),
        (Some("a \"job\""), Some("late"))
    );
    let calls: Vec<_> =
        pair.collectives.iter().map(|call| (call.seq, &*call.shape.kind, call.step, call.state)).collect();
    assert_eq!(
        calls,
        [(0, "all-reduce", Some(3), CallState::Done), (1, "barrier", Some(3), CallState::Failed)]
    );
    assert!(dump.started < pair.collectives[0].ended.unwrap() && pair.collectives[1].enqueued < dump.time);

    let later = stored
        .replace(r#"{""#, r#"{"new":[{"x":1}],""#)
        .replace(r#""hosts":{"new":[{"x":1}],"#, r#""hosts":{"#);
    let later = later.replace(r#""failed""#, r#""paused""#).replace("barrier", "shuffle");
    let call = Dump::from_json(later.as_bytes()).unwrap().communicators.remove(1).collectives.remove(1);
    assert_eq!((call.state, &*call.shape.kind), (CallState::Unknown, "shuffle"));

    let refusal = |json: &str| Dump::from_json(json.as_bytes()).unwrap_err().to_string();
    assert!(refusal(r#"{"version":2,"pid":"x"}"#).contains("version 2"));
    assert!(refusal("{}").contains("not a dump"));
    assert!((0..stored.trim_end().len()).step_by(7).all(|end| refusal(&stored[..end]).contains("damaged")));
}

pub fn register(suite: &mut Suite) {
    suite.scenario("asks", asks);
    suite.scenario("fails", fails);
    suite.scenario("joins", joins);
    suite.scenario("stuck", stuck);
    suite.scenario("moves", moves);
    suite.test(
        "a_long_wait_is_dumped_by_every_rank_before_it_fails",
        a_long_wait_is_dumped_by_every_rank_before_it_fails,
    );
    suite.test("a_relative_directory_stays_where_it_was", || {
        _ = Job::new("moves", 1).argument(Folder::new("moves").name()).run()
    });
    suite.scenario("waits", a_waiting_start_up_is_in_the_monitor);
    suite.scenario("streams", streams);
    suite.test("every_rank_dumps_on_request_and_at_its_end", every_rank_dumps_on_request_and_at_its_end);
    suite.test(
        "a_failure_is_dumped_also_by_ranks_outside_communication",
        a_failure_is_dumped_also_by_ranks_outside_communication,
    );
    suite.test("a_failed_start_up_is_dumped", a_failed_start_up_is_dumped);
    suite.test("a_waiting_start_up_is_in_the_monitor", || _ = Job::new("waits", 1).run());
    suite.test("a_directory_that_cannot_be_made_is_refused", a_directory_that_cannot_be_made_is_refused);
    suite.test(
        "every_call_is_streamed_once_or_counted_as_lost",
        every_call_is_streamed_once_or_counted_as_lost,
    );
    suite.test("the_first_format_still_opens", the_first_format_still_opens);
}
