//! Which of NCCL's functions each call becomes, as the fake NCCL prints them.

use std::io::Write;
use std::path::PathBuf;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Backend, Call, Communicator, ReduceOp, bf16};
use oxcl_testkit::{Job, Suite};

use super::{expect, fake, job_of};
use crate::add;

/// A rank on a GPU of its own, and buffers of 2, 2 and 4 elements.
fn prepared(hint: Option<(&str, &str)>) -> (Communicator, [DeviceBuffer<bf16>; 3]) {
    let gpu = std::env::var("RANK").unwrap().parse().unwrap();
    let builder = Communicator::builder().device(gpu);
    let comm =
        hint.into_iter().fold(builder, |builder, (key, value)| builder.hint(key, value)).build().unwrap();
    let stream = Stream::new(gpu).unwrap();
    (comm, [2, 2, 4].map(|len| DeviceBuffer::zeroed(&stream, len).unwrap()))
}

fn say(text: impl std::fmt::Display) {
    print!("{text} ");
    std::io::stdout().flush().unwrap();
}

fn calls(argument: &str) {
    let (which, hint) = argument.split_once(' ').unwrap_or((argument, ""));
    let (comm, [mut first, mut second, mut both]) = prepared(hint.split_once('='));
    let (peer, sum) = (1 - comm.rank(), ReduceOp::Sum);
    let outcome = match which {
        "rooted" => comm
            .run(Call::gather(&first, &mut both, 1))
            .and_then(|_| comm.run(Call::scatter(&both, &mut first, 1)))
            .and_then(|_| comm.run(Call::all_to_all(&first, &mut second)))
            .map(drop),
        "uneven" => {
            let even = || [1, 1];
            comm.run(Call::all_gather_v(&first, &mut both, [2, 2])).unwrap();
            comm.run(Call::reduce_scatter_v(&both, [2, 2], &mut first, sum)).unwrap();
            comm.run(Call::all_to_all_v(&first, even(), &mut second, even())).unwrap();
            say(comm.recent_calls().last().unwrap().call.backend);
            comm.run(Call::all_to_all_v(&first, even(), &mut second, even()).backend(Backend::Nccl)).map(drop)
        }
        "factors" => {
            let op = ReduceOp::PreMulSum(1.5f32.into());
            comm.all_reduce(&mut first, op).unwrap();
            // SAFETY: `second` is on the same stream.
            comm.run(unsafe { Call::all_reduce(&mut first, op).factor_on_device(second.as_ptr().cast()) })
                .map(drop)
        }
        "group" => {
            let mut bits = DeviceBuffer::from_slice(&first.stream(), &[1u8 << comm.rank()]).unwrap();
            let mut group = comm.group();
            group.add(Call::all_reduce(&mut both, sum));
            group.add(Call::recv(&mut second, peer, 0).queued());
            group.add(Call::all_reduce(&mut bits, ReduceOp::BitOr));
            group.add(Call::send(&first, peer, 0).queued());
            group.add(Call::barrier());
            assert_eq!(group.run().unwrap()[1].source, Some(peer));
            assert_eq!(bits.to_vec().unwrap(), [3]);
            comm.recent_calls().iter().for_each(|record| say(record.call.backend));
            Ok(())
        }
        "hinted" => {
            comm.all_reduce(&mut first, sum).and_then(|()| comm.broadcast(&mut first, 0)).unwrap();
            let mut group = comm.group();
            group.add(Call::send(&first, peer, 0).queued());
            group.add(Call::recv(&mut second, peer, 0).queued());
            group.run().map(|_| comm.recent_calls()[1..].iter().for_each(|record| say(record.call.backend)))
        }
        "split" => comm.split(Some(7), -(comm.rank() as i64)).and_then(|child| {
            let child = child.unwrap();
            child.run(Call::send(&first, 1 - child.rank(), 0).queued()).and_then(|_| child.close())
        }),
        "send" => comm.run(Call::send(&first, peer, 0).queued().timeout(super::SHORT)).map(drop),
        "orphan" => {
            comm.barrier().unwrap();
            if comm.rank() == 0 {
                // SAFETY: it takes no pointers.
                unsafe { libc::_exit(0) };
            }
            comm.run(Call::recv(&mut first, peer, 0).queued()).map(drop)
        }
        "exit" => {
            comm.barrier().and_then(|()| comm.all_reduce(&mut first, sum)).unwrap();
            first.stream().synchronize().unwrap();
            if comm.rank() == 0 {
                std::process::exit(0);
            }
            // A death would fail `check` after a second.
            std::thread::sleep(super::SHORT);
            comm.check()
        }
        _ => unreachable!("{which}"),
    };
    match outcome.and_then(|()| comm.close()) {
        Ok(()) => println!("end"),
        Err(error) => println!("{error}"),
    }
}

fn beside_the_fake(name: &str) -> String {
    PathBuf::from(fake().unwrap_or_default()).with_file_name(name).display().to_string()
}

/// The stand-in is preloaded, and the fake lies on the library path under the same name.
fn behind_the_stand_in() {
    let folder = std::env::temp_dir().join(format!("oxcl-test-nccl-{}", std::process::id()));
    std::fs::create_dir(&folder).unwrap();
    std::os::unix::fs::symlink(fake().unwrap(), folder.join("libnccl.so.2")).unwrap();
    let path = format!("{}:{}", folder.display(), std::env::var("LD_LIBRARY_PATH").unwrap());
    let job = Job::new("two calls", 2).argument(60).env("EMULATED_GPUS", 2).env("LD_LIBRARY_PATH", path);
    let outputs = job.env("LD_PRELOAD", beside_the_fake("fake_stand_in.so")).run();
    std::fs::remove_dir_all(folder).unwrap();
    assert!(outputs[1].contains("nccl native"), "{outputs:?}");
}

pub fn register(suite: &mut Suite) {
    suite.scenario("calls", calls);
    let job = |which: &str| job_of("calls", 2).argument(which).env("FAKE_NCCL", "tells");
    let old = |which| job(which).env("OXCL_NCCL_LIBRARY", beside_the_fake("fake_nccl_old.so"));
    let cases = [
        ("its_own_rooted_calls", job("rooted"), "Init Gather:4 Scatter:4 AlltoAll:2 end"),
        (
            "an_old_release_exchanges",
            old("rooted"),
            "InitRank ( Recv:4 Send:4 Recv:4 ) ( Send:4 Send:4 Recv:4 ) ( Send:2 Recv:2 Send:2 Recv:2 ) end",
        ),
        (
            "uneven_calls",
            job("uneven"),
            "( Broadcast:4 Broadcast:4 ) ( Reduce:2 Reduce:2 ) native ( Send:2 Recv:2 Send:2 Recv:2 ) end",
        ),
        ("factors", job("factors"), "PreMul=3fc0 AllReduce:2 PreMul=device AllReduce:2 end"),
        (
            "a_group",
            job("group"),
            "Init ( Recv:4 Send:4 AllReduce:4 ) native nccl native native nccl nccl end",
        ),
        ("no_hint", job("hinted"), "nccl nccl nccl nccl end"),
        ("a_hint_for_sums", job("hinted algo_allreduce=ctring"), "Recv:4 ) native nccl nccl nccl end"),
        ("a_hint_for_sends", job("hinted algo_sendrecv=ctran"), "Broadcast:4 nccl nccl native native end"),
        ("a_hint_for_all", job("hinted ncclx.comm.useCtran=1"), "native native native native end"),
        ("a_split", job("split"), "Init Split=1,0 Send:4 end"),
        ("a_split_by_an_old_release", old("split"), "InitRank InitRank Send:4 end"),
        (
            "a_split_fails",
            job("split").env("FAKE_NCCL", "split fails"),
            "NCCL failed in set-up: ncclInternalError",
        ),
        ("options", job("send").env("OXCL_NCCL_CONFIG", "maxCTAs=4,netName=IB"), "Init=IB,4 Send:4 end"),
        ("a_sender_dies", job("orphan").env("FAKE_NCCL", "stream hangs"), "rank 0 is dead"),
        ("an_exit_after_the_stream_is_no_death", job("exit"), "AllReduce:2 end"),
        ("a_send_hangs", job("send").env("FAKE_NCCL", "stream hangs"), "waited 3.0s"),
    ];
    cases.into_iter().for_each(|(name, job, expected)| expect(suite, name, job, expected));
    add(suite, "routing::behind_the_stand_in", || fake().map(drop), behind_the_stand_in);
}
