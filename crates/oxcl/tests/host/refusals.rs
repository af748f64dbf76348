//! Bad input is named, changes no buffer, and leaves the communicator usable.

use oxcl::{
    Algorithm, Backend, Call, Communicator, DataType, Error, Memory, Parts, RawBuffer, ReduceOp, Result,
};
use oxcl_testkit::{Job, Suite};

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::InvalidArgument { .. }) && error.to_string().contains(words), "{error}");
}

#[allow(unsafe_code)]
fn bad_arguments_change_nothing(comm: &Communicator) {
    use ReduceOp::Sum;
    let (input, mut output) = ([1f32; 6], [7f32; 6]);
    let out = &mut output;
    refused(comm.broadcast(out, 2), "root 2 is out of range: there are 2 ranks");
    refused(comm.send(&input, 5, 0), "peer 5 is out of range");
    refused(
        comm.all_reduce_into(&input[..5], out, Sum),
        "the output has 6 elements, but all-reduce over 2 ranks needs 5",
    );
    refused(comm.all_reduce_into(&[1i32; 6], out, Sum), "the input holds i32, but the output f32");
    refused(comm.all_reduce(out, ReduceOp::BitXor), "bitwise xor needs an integer type, not f32");
    refused(comm.all_reduce(out, ReduceOp::PreMulSum(2f64.into())), "the factor is f64");
    refused(comm.all_gather(&input, out), "needs 12");
    refused(comm.reduce_scatter(&input, out, Sum), "the input has 6 elements");
    refused(comm.all_to_all(&input[..5], &mut out[..5]), "5 elements do not divide among 2 ranks");
    refused(comm.run(Call::all_gather_v(&input[..3], &mut *out, [3])), "has 1 parts, but there are 2 ranks");
    refused(comm.run(Call::all_gather_v(&input[..4], &mut *out, [4, 4])), "ends outside the output of 6");
    refused(
        comm.run(Call::all_gather_v(&input[..1], &mut *out, [3, 3])),
        "1 elements as input, but 3 as output",
    );
    refused(
        comm.run(Call::all_gather_v(&input[..3], &mut *out, Parts::at([(2, 3), (0, 3)]))),
        "overlap at element 2",
    );
    refused(
        comm.run(Call::all_to_all(&input, &mut *out).algorithm(Algorithm::Tree)),
        "tree algorithm cannot do all-to-all",
    );
    refused(comm.run(Call::all_reduce(&mut *out, Sum).channels(0)), "0 channels");
    refused(comm.run(Call::all_reduce(&mut *out, Sum).backend(Backend::Nccl)), "only device buffers");
    // SAFETY: the calls are refused before they touch the buffers.
    let raw = |data: *mut f32| unsafe { RawBuffer::new(data.cast(), 4, DataType::F32, Memory::Host) };
    let start = out.as_mut_ptr();
    refused(comm.run(Call::all_reduce_into(raw(start), raw(start.wrapping_add(1)), Sum)), "not in place");
    let (same, whole) = (Parts::at([(0, 4); 2]), raw(start));
    refused(comm.run(Call::reduce_scatter_v(whole, same, whole, Sum)), "not in place");
    refused(comm.run(Call::all_reduce(raw(std::ptr::null_mut()), Sum)), "is not memory");
    refused(comm.subgroup(&[0, 1, 0]), "rank 0 is listed twice");
    refused(comm.subgroup(&[1 - comm.rank()]), "is not listed");

    let mut group = comm.group();
    group.add(Call::all_reduce(&mut *out, Sum));
    group.add(Call::broadcast([0u8], 9));
    refused(group.run(), "root 9");
    let (kept, outcome) = comm.start(Call::reduce(vec![5u8], Sum, 2)).wait();
    refused(outcome, "root 2");
    assert_eq!((output, kept), ([7.0; 6], vec![5]));

    assert!(comm.recent_calls().is_empty());
    comm.all_reduce(&mut output, Sum).unwrap();
    assert_eq!(output, [14.0; 6]);
}

pub fn register(suite: &mut Suite) {
    crate::ranks!(suite; 2 => bad_arguments_change_nothing);
    suite.scenario("refused", |_| println!("{}", Communicator::from_env().unwrap_err()));
    let environments: [(_, &[_], _); 5] = [
        ("a_rank_that_is_no_number", &[("RANK", "abc")], "RANK=\"abc\""),
        ("a_rank_above_the_world_size", &[("RANK", "5")], "RANK=\"5\""),
        (
            "an_unknown_backend",
            &[("OXCL_BACKEND", "mpi")],
            "OXCL_BACKEND=\"mpi\": expected one of native, nccl",
        ),
        ("a_bad_timeout", &[("OXCL_TIMEOUT", "soon")], "OXCL_TIMEOUT=\"soon\": expected a positive number"),
        (
            "a_missing_backend",
            &[("OXCL_BACKEND", "nccl"), ("OXCL_NCCL_LIBRARY", "/no/such.so")],
            "is not available",
        ),
    ];
    for (name, variables, words) in environments {
        suite.test(format!("refuses_{name}"), move || {
            let job =
                variables.iter().fold(Job::new("refused", 2), |job, (name, value)| job.env(name, value));
            job.run().iter().for_each(|output| assert!(output.contains(words), "{output}"));
        });
    }
}
