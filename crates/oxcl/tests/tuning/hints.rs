//! Hints, variables and overrides, and their order of precedence.

use oxcl::Algorithm::*;
use oxcl::tuning::{self, Query, Rule};
use oxcl::{Backend, Call, CallKind, Communicator, Protocol, ReduceOp};
use oxcl_testkit::{Job, Suite};

use crate::{RANKS, add, float_sum, gathering, last, one_sum, sum};

/// Each call repeats one that has been remembered.
fn live_hints(comm: &Communicator) {
    let with = |key, value, call: &dyn Fn() -> oxcl::Signature| {
        let before = call();
        comm.set_hint(key, value).unwrap();
        assert_eq!(comm.hint(key).unwrap().as_deref(), Some(value));
        let hinted = call();
        comm.reset_hint(key).unwrap();
        let route = |it: oxcl::Signature| (it.algorithm, it.protocol, it.channels);
        assert!(route(call()) == route(before) && route(hinted) != route(before), "{key}={value}");
        hinted
    };
    let (small_sum, gather) = (|| sum(comm, 64), || gathering(comm));
    assert_eq!(with("algorithm", "two-shot", &small_sum).algorithm, Some(TwoShot));
    assert_eq!(with("protocol", "simple", &small_sum).protocol, Protocol::Simple);
    assert_eq!(with("NCCL_NCHANNELS", "3", &small_sum).channels, 3);
    assert_eq!(with("NCCL_PROTO", "^LL", &small_sum).protocol, Protocol::Simple);
    assert_eq!(with("NCCL_ALGO", "tree;allreduce:nvls,ring", &small_sum).algorithm, Some(Ring));
    for (value, algorithm) in [("ctdirect", TwoLevel), ("ctring", Ring), ("ctarg", TwoShot)] {
        assert_eq!(with("algo_allreduce", value, &small_sum).algorithm, Some(algorithm));
    }
    for (value, algorithm) in [("ctring", Ring), ("ctrd", HalvingDoubling), ("ctbrucks", Pat)] {
        assert_eq!(with("algo_allgather", value, &gather).algorithm, Some(algorithm));
    }
    let average = || {
        comm.run(Call::reduce_scatter(&[3f32; RANKS], &mut [0f32], ReduceOp::Avg)).unwrap();
        last(comm)
    };
    assert_eq!(with("ncclx.comm.algo_reducescatter", "avg:patavg", &average).algorithm, Some(Pat));

    assert!(comm.set_hint("algoritm", "tree").unwrap_err().to_string().ends_with("nearest is algorithm"));
    assert!(comm.set_hint("NCCL_ALGO", "rnig").unwrap_err().to_string().contains("expected one of"));
    assert!(comm.set_hint("transport", "tcp").unwrap_err().to_string().contains("fixed when"));
}

fn changes_keep_the_order_of_calls(comm: &Communicator) {
    comm.set_hint("algorithm", "two-shot").unwrap();
    let mut planned = comm.plan(Call::all_reduce(vec![1u8; 8], ReduceOp::Sum)).unwrap();
    let start = || comm.start(Call::all_reduce(vec![1u8; 8], ReduceOp::Sum));
    let before = [(); 4].map(|()| start());
    comm.set_hint("algorithm", "ring").unwrap();
    before.into_iter().chain([start()]).for_each(|pending| _ = pending.wait().1.unwrap());
    planned.run().unwrap();
    let ran: Vec<_> = comm.recent_calls().iter().map(|record| record.call.algorithm.unwrap()).collect();
    assert_eq!(ran, [TwoShot, TwoShot, TwoShot, TwoShot, Ring, TwoShot]);

    comm.set_override(Rule::new(CallKind::AllGather, ..).algorithm(Pat)).unwrap();
    let child = comm.split(Some(0), 0).unwrap().unwrap();
    comm.clear_hints().unwrap();
    assert_eq!([sum(&child, 8).algorithm, gathering(&child).algorithm], [Some(Ring), Some(Pat)]);
    assert_ne!(sum(comm, 8).algorithm, Some(Ring));
    child.close().unwrap();
}

/// The variables give `algorithm`, and a file with one row for halving and doubling.
fn precedence(_: &str) {
    oxcl::hints::set("algorithm", "one-shot").unwrap();
    tuning::set_override(Rule::new(CallKind::AllReduce, 100..=200).algorithm(Ring)).unwrap();
    let comm = &Communicator::builder().hint("algorithm", "two-level").build().unwrap();
    let runs = |bytes, algorithm, reason: &str| {
        assert_eq!(sum(comm, bytes).algorithm, Some(algorithm), "{reason}");
        let explanation = comm.explain(&Query::new(CallKind::AllReduce, bytes)).unwrap();
        assert!(
            explanation.algorithm == algorithm && explanation.reasons.algorithm.contains(reason),
            "{explanation}"
        );
    };
    comm.run(Call::all_reduce(&mut [0u8; 150], ReduceOp::Sum).algorithm(OneShot)).unwrap();
    assert_eq!(last(comm).algorithm, Some(OneShot));
    comm.set_override(Rule::new(CallKind::AllReduce, 150..151).algorithm(Tree)).unwrap();
    runs(150, Tree, "the override allreduce,150,150,tree");
    runs(151, Ring, "the override allreduce,100,200,ring");
    runs(201, TwoLevel, "the hint algorithm=two-level");
    comm.reset_override(CallKind::AllReduce).unwrap();
    runs(150, TwoLevel, "the hint");
    comm.clear_hints().unwrap();
    runs(150, TwoShot, "OXCL_ALGORITHM=two-shot");
    comm.set_hint("algorithm", "auto").unwrap();
    runs(150, HalvingDoubling, "nccl_tuner.conf:1");
    comm.set_hint("NCCL_ALGO", "Tree").unwrap();
    runs(150, Tree, "the cost model, within the hint algorithms=Tree");

    let refusal = |rule| comm.set_override(rule).unwrap_err().to_string();
    assert!(
        refusal(Rule::new(CallKind::AllReduce, ..).algorithm(Pat))
            .ends_with("pat algorithm cannot do all-reduce")
    );
    assert!(refusal(Rule::new(CallKind::AllReduce, 8..8)).contains("no size"));
    assert!(refusal(Rule::new(CallKind::AllReduce, ..).channels(0)).contains("expected 1 to 1024"));
    comm.barrier().unwrap();
}

/// More sizes than are remembered, twice over, and then the protocol on both sides of its limit.
fn each_size_gets_its_own_choice(comm: &Communicator) {
    for from in (0..200).step_by(20) {
        comm.set_override(Rule::new(CallKind::AllReduce, from..from + 10).algorithm(Ring)).unwrap();
    }
    for bytes in (0..200).chain((0..200).rev()) {
        assert_eq!(sum(comm, bytes).algorithm == Some(Ring), bytes % 20 < 10, "{bytes}");
    }
    assert_eq!([64, 65].map(|bytes| sum(comm, bytes).protocol), [Protocol::LowLatency, Protocol::Simple]);
}

fn only_naming_ring_changes_the_order(comm: &Communicator) {
    let all_but_ring = "^one-shot,two-shot,two-level,tree,halving-doubling";
    for (list, uses_ring) in [("Ring", true), ("Ring,Tree", false), (all_but_ring, false)] {
        comm.set_hint("NCCL_ALGO", list).unwrap();
        assert_eq!(float_sum(comm, 1 << 20) == Ring, uses_ring, "{list}");
    }
    assert_eq!(sum(comm, 8).algorithm, Some(Ring));
    comm.set_hint("any_order", "1").unwrap();
    assert_eq!(float_sum(comm, 1 << 20), Ring);
}

fn backend_hints(comm: &Communicator) {
    let backend = |kind, device| comm.explain(&Query::new(kind, 8).device(device)).unwrap().backend;
    for kind in oxcl_tune::COLLECTIVES {
        comm.set_hint(&format!("backend.{kind}"), "gloo").unwrap();
        let moved =
            oxcl_tune::COLLECTIVES.into_iter().filter(|&it| backend(it, false) == Some(Backend::Gloo));
        assert!(moved.eq([kind]), "{kind}");
        comm.clear_hints().unwrap();
    }
    comm.set_hint("algo_alltoallv", "ctran").unwrap();
    let mut uneven = Query::new(CallKind::AllToAll, 0).device(true);
    uneven.pairwise = true;
    assert_eq!(
        [comm.explain(&uneven).unwrap().backend, backend(CallKind::AllToAll, true)],
        [Some(Backend::Native), None]
    );
    comm.set_hint("NCCL_ALGO", "Ring").unwrap();
    assert_eq!(backend(CallKind::AllReduce, true), None);
    comm.set_hint("ncclx.comm.useCtran", "1").unwrap();
    comm.set_hint("algo_allgather", "orig").unwrap();
    comm.set_hint("backend.reduce", "nccl").unwrap();
    let kinds = [CallKind::AllReduce, CallKind::AllGather, CallKind::Reduce];
    assert_eq!(kinds.map(|kind| backend(kind, true)), [Some(Backend::Native), None, Some(Backend::Nccl)]);
    comm.run(Call::reduce(&mut [1u8], ReduceOp::Sum, 0)).unwrap();
    assert_eq!(last(comm).backend, Backend::Native);
}

/// Has rank 0 send rank 1 enough for Gloo to carry, and says by which backend.
fn exchange(comm: &Communicator) -> Backend {
    let (peer, mut data) = (1 - comm.rank(), vec![comm.rank() as u8; 20_000]);
    if peer == 1 { comm.send(&data, peer, 0) } else { comm.recv(&mut data, peer, 0).map(drop) }.unwrap();
    assert!(data.iter().all(|&it| it == 0));
    let is_transfer = |call: &oxcl::Signature| matches!(call.kind, CallKind::Send | CallKind::Recv);
    comm.recent_calls().iter().map(|record| record.call).rfind(is_transfer).unwrap().backend
}

fn gloo_for_one_kind(comm: &Communicator) {
    assert_eq!(sum(comm, 64).backend, Backend::Native);
    comm.set_hint("backend.all-reduce", "gloo").unwrap();
    assert_eq!([sum(comm, 64).backend, gathering(comm).backend], [Backend::Gloo, Backend::Native]);

    let exchanged_by = |hints: &[(&str, &str)]| {
        comm.clear_hints().unwrap();
        hints.iter().for_each(|(key, value)| comm.set_hint(key, value).unwrap());
        exchange(comm)
    };
    assert_eq!(exchanged_by(&[("backend.send-recv", "gloo")]), Backend::Gloo);
    assert_eq!(exchanged_by(&[]), Backend::Native);
    assert_eq!(exchanged_by(&[("backend.send-recv", "nccl")]), Backend::Native);
    comm.barrier().unwrap();
}

/// The variable names `gloo`.
fn ctran_for_sends(_: &str) {
    let comm = Communicator::from_env().unwrap();
    for (value, backend) in [("orig", Backend::Gloo), ("ctran", Backend::Native)] {
        comm.set_hint("algo_sendrecv", value).unwrap();
        assert_eq!((sum(&comm, 64).backend, exchange(&comm)), (Backend::Gloo, backend));
    }
    comm.close().unwrap();
}

fn sockets() -> usize {
    let targets =
        std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fd.ok()?.path().read_link().ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

fn channels_are_sockets(comm: &Communicator) {
    comm.set_hint("algorithm", "one-shot").unwrap();
    sum(comm, 4 << 20);
    let before = sockets();
    comm.barrier().unwrap();
    comm.set_hint("NCCL_NCHANNELS", "3").unwrap();
    sum(comm, 4 << 20);
    assert!(sockets() >= before + 2 * (RANKS - 1));
    comm.barrier().unwrap();
}

/// Ranks of a subgroup compare no settings, so there a smaller buffer shows as messages of another length.
fn buffer_size_cuts_messages(comm: &Communicator) {
    for algorithm in ["one-shot", "two-shot", "ring", "tree", "halving-doubling"] {
        comm.set_hint("algorithm", algorithm).unwrap();
        float_sum(comm, 50_004);
    }
    let hints = [("buffer_size".to_owned(), (1024 << comm.rank()).to_string())];
    let unlike = comm.split_with(Some(0), 0, &hints).unwrap().unwrap();
    let error = unlike.all_reduce(&mut vec![0u8; 50_000][..], ReduceOp::Sum).unwrap_err().to_string();
    assert!(error.contains("does not fit"), "{error}");
    comm.barrier().unwrap();
}

pub fn register(suite: &mut Suite) {
    add(suite, "each_hint_changes_the_next_call", live_hints, |job| job);
    add(suite, "changes_keep_the_order_of_calls", changes_keep_the_order_of_calls, |job| job);
    add(suite, "each_size_gets_its_own_choice", each_size_gets_its_own_choice, |job| job);
    add(suite, "only_naming_ring_changes_the_order", only_naming_ring_changes_the_order, |job| job);
    add(suite, "hints_send_a_kind_of_call_to_a_backend", backend_hints, |job| job);
    add(suite, "channels_are_sockets", channels_are_sockets, |job| job.env("OXCL_TRANSPORT", "tcp"));
    add(suite, "buffer_size_cuts_messages", buffer_size_cuts_messages, |job| job.env("NCCL_BUFFSIZE", 1024));

    suite.scenario("gloo_for_one_kind", |_| gloo_for_one_kind(&Communicator::from_env().unwrap()));
    let has_gloo = || oxcl::availability(Backend::Gloo).map(drop).map_err(|error| error.to_string());
    suite.test_if("a_hint_sends_one_kind_to_gloo", has_gloo, || _ = Job::new("gloo_for_one_kind", 2).run());
    suite.scenario("ctran_for_sends", ctran_for_sends);
    suite.test_if("a_hint_takes_sends_from_gloo", has_gloo, || {
        Job::new("ctran_for_sends", 2).env("OXCL_BACKEND", "gloo").run();
    });

    suite.scenario("precedence", precedence);
    suite.test("the_order_of_precedence_holds", || {
        let file = crate::file("precedence", "allreduce,0,1K,halving-doubling,ll,-1,-1,-1");
        Job::new("precedence", RANKS).env("OXCL_ALGORITHM", "two-shot").env("OXCL_TUNER_FILE", file).run();
    });
    suite.test("nccls_variables_apply", || {
        let said = one_sum(|job| {
            job.env("NCCL_ALGO", "NVLS,Ring").env("NCCL_PROTO", "Simple").env("NCCL_NCHANNELS", 2)
        });
        assert!(said.contains("ring, simple, 2 channels"), "{said}");
    });
    suite.test("what_is_meant_for_nccl_breaks_nothing", || {
        let variables = [
            ("NCCL_ALGO", "NVLS"),
            ("NCCL_PROTO", "LL512"),
            ("NCCL_NTHREADS", "-2"),
            ("NCCL_BUFFSIZE", "0x400000"),
            ("NCCL_TUNER_PLUGIN", "absent"),
            ("NCCL_TUNER_CONFIG_FILE", "absent.conf"),
        ];
        let said = one_sum(|job| variables.iter().fold(job, |job, (name, value)| job.env(name, value)));
        for part in ["ignoring NCCL_PROTO", "plugin absent is missing", "absent.conf", ", ll)"] {
            assert!(said.contains(part), "{said}");
        }
    });
}
