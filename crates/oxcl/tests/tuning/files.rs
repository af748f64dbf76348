//! Tuner files.

use oxcl::Algorithm::*;
use oxcl::tuning::Query;
use oxcl::{Call, CallKind, Cause, Communicator, Protocol, ReduceOp};
use oxcl_testkit::{Job, Suite};

use crate::{RANKS, add, file, float_sum, gathering, last, one_sum, refusals, sum};

/// For a sum, the channels say which line ran.
const ROWS: &str = "\
allreduce,0,-1,nvls,simple,1,-1,-1
allreduce,0,-1,pat,simple,2,-1,-1
allreduce,0,-1,tree,simple,3,1,-1
allreduce,0,-1,tree,simple,4,-1,4
allreduce,0,-1,two-level,simple,5,-1,-1,2
allreduce,0,-1,halving-doubling,simple,6,-1,-1,-1,1
allreduce,600,700,ring,ll128,7,2,3,1,0
allreduce,0,1000,two-shot,simple,8,-1,-1
allgather,3,3,pat,simple,-1,-1,-1
";

fn every_column_is_matched(comm: &Communicator) {
    // All these sizes are in one class of the cost model, and each comes after another has been remembered.
    for (bytes, line) in [(599, 8), (600, 7), (700, 7), (701, 8), (650, 7), (1000, 8), (1001, 0), (1000, 8)] {
        assert_eq!(sum(comm, bytes).channels, line, "{bytes}");
        comm.start(Call::all_reduce(vec![0u8; bytes], ReduceOp::Sum)).wait().1.unwrap();
        assert_eq!(last(comm).channels, line, "{bytes}");
    }
    let [seventh, eighth] = [600, 8].map(|bytes| sum(comm, bytes));
    assert_eq!((seventh.algorithm, seventh.protocol), (Some(Ring), Protocol::LowLatency));
    assert_eq!((eighth.algorithm, eighth.protocol), (Some(TwoShot), Protocol::Simple));
    assert_eq!((float_sum(comm, 600), gathering(comm).algorithm), (Ring, Some(Pat)));

    let call = || Call::all_reduce(vec![0u8; 600], ReduceOp::Sum);
    for (collectives, line) in [(2, 5), (3, 8), (1, 7)] {
        let mut group = comm.group();
        (0..collectives).for_each(|_| group.add(call()));
        group.run().unwrap();
        assert_eq!(last(comm).channels, line);
    }
    comm.plan(call()).unwrap().run().unwrap();
    assert_eq!((last(comm).algorithm, last(comm).channels), (Some(HalvingDoubling), 6));
    comm.run(call().registered()).unwrap();
    assert_eq!((last(comm).channels, sum(comm, 600).channels), (6, 7));

    let passed_over = comm.explain(&Query::new(CallKind::AllReduce, 600)).unwrap().passed_over;
    let reasons =
        ["no nvls", "cannot do this all-reduce", "nNodes", "nRanks", "numPipeOps", "regBuff", "line 7 comes"];
    assert!(
        passed_over.len() == 7 && passed_over.iter().zip(reasons).all(|(it, why)| it.contains(why)),
        "{passed_over:?}"
    );

    if comm.rank() < 2 {
        let one_host = comm.subgroup(&[0, 1]).unwrap();
        assert_eq!(sum(&one_host, 600).channels, 3);
        one_host.close().unwrap();
    }
    comm.set_hint("NCCL_PROTO", "Simple").unwrap();
    assert_eq!(sum(comm, 600).channels, 8);
}

fn disagreement(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let error = comm.all_reduce(&mut [1u8; 64], ReduceOp::Sum).and_then(|()| comm.barrier()).unwrap_err();
    assert!(matches!(error.cause(), Some(Cause::Mismatch { .. })), "{error}");
    println!("{error}");
}

pub fn register(suite: &mut Suite) {
    add(suite, "every_column_is_matched", every_column_is_matched, |job| {
        job.hosts(&[0, 0, 1]).env("NCCL_TUNER_CONFIG_FILE", file("columns", ROWS))
    });
    suite.test("the_working_directorys_file_is_read", || {
        let path = file("default", "allreduce,0,1K,nvls,ll,1,1,-1\nallreduce,0,1K,ring,simple,5,1,-1");
        let folder = path.strip_suffix("nccl_tuner.conf").unwrap();
        let there = |job: Job| job.wrapper(|_| ["env", "-C", folder].map(String::from).into());
        let said = one_sum(there);
        assert!(
            said.contains("nccl_tuner.conf:1: native skips this row") && said.contains("ring, simple, 5"),
            "{said}"
        );
        assert!(!one_sum(|job| there(job).env("OXCL_TUNER_FILE", "none")).contains("ring"));
    });
    suite.test("one_ranks_bad_file_stops_all_by_name", || {
        let bad = file("misspelt", "\nallreduce,0,1K,rnig,ll,1,1,-1");
        let large = file("large", &"#".repeat((1 << 20) + 1));
        for (path, message) in [
            (&*bad, "conf:2: algorithm is \"rnig\""),
            (&large, "limit of 1 MiB"),
            ("absent", "read the tuner file absent"),
        ] {
            let said = refusals(|job| job.env_by_rank("OXCL_TUNER_FILE", |rank| ["none", path][rank]));
            assert!(said.iter().all(|said| said.contains(message)), "{said:?}");
        }
    });
    suite.test("the_log_explains_each_choice", || {
        let rows = file("log", "allreduce,0,8,tree,ll,-1,-1,-1\nallreduce,0,1K,ring,ll,-1,-1,-1");
        for (level, shows_passed_over) in [("INFO", false), ("TRACE", true)] {
            let said = one_sum(|job| job.env("OXCL_TUNER_FILE", &rows).env("NCCL_DEBUG", level));
            assert!(said.contains(&format!("algorithm ring ({rows}:2)")), "{said}");
            assert_eq!(
                said.contains(&format!("passed over {rows}:1: the call is larger")),
                shows_passed_over
            );
        }
    });
    suite.scenario("sum_of", |bytes| {
        oxcl::trace::print_log();
        let comm = Communicator::from_env().unwrap();
        assert_eq!(sum(&comm, bytes.parse().unwrap()).protocol, Protocol::LowLatency);
    });
    suite.test("ll128_on_a_large_call_draws_a_warning", || {
        let rows = file("ll128", "allreduce,0,-1,auto,ll128,-1,-1,-1");
        for (variable, value, source) in
            [("OXCL_TUNER_FILE", &*rows, "conf:1"), ("NCCL_PROTO", "LL128", "NCCL_PROTO=LL128")]
        {
            let said =
                |bytes: usize| Job::new("sum_of", 2).argument(bytes).env(variable, value).run().remove(0);
            assert!(said(100_000).contains(&format!("{source} has large calls run by ll")));
            assert!(!said(1000).contains("large calls"));
        }
    });
    suite.scenario("disagreement", disagreement);
    suite.test("ranks_whose_files_differ_get_an_error", || {
        let path = |name| file(&format!("differ-{name}"), &format!("allreduce,0,1K,{name},ll,-1,-1,-1"));
        let (tree, ring) = (path("tree"), path("ring"));
        // A ring and a tree talk to different peers.
        for odd in [0, RANKS] {
            let job = Job::new("disagreement", RANKS + 1);
            let said =
                job.env_by_rank("OXCL_TUNER_FILE", |rank| if rank == odd { &tree } else { &ring }).run();
            assert!(said.iter().all(|said| said.contains("tree") && said.contains("ring")), "{said:?}");
        }
    });
}
