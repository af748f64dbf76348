//! Device memory over net plugins, and real NCCL over the example.

#[path = "../plugins/support.rs"]
mod support;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Call, Communicator, ReduceOp};
use oxcl_testkit::{Suite, conformance};

use self::support::{count, example, pattern, strict, unpacking};
use crate::{OnDevice, add, has_gpu, has_nccl, has_real_gpu, native, nccl};

fn join() -> (Communicator, Stream) {
    let comm = Communicator::from_env().unwrap();
    let stream = Stream::for_rank(&comm).unwrap();
    (comm, stream)
}

fn collectives(argument: &str) {
    let (comm, stream) = join();
    let cases = conformance::random(comm.world_size(), 60, 3 << 20, 11);
    conformance::check(&comm, &OnDevice::new(stream, false), &cases);
    comm.close().unwrap();
    // More than once round the queue.
    assert!(argument != "unpacked" || count("unpack rows") > 16, "{} rows", count("unpack rows"));
}

/// From the device and from the host, to the device and to the host.
fn sends(argument: &str) {
    let (comm, stream) = join();
    let (rank, peer) = (comm.rank(), 1 - comm.rank());
    // After this, neither rank can be dialled before it knows its GPU.
    let mut token = DeviceBuffer::<u8>::zeroed(&stream, 1).unwrap();
    comm.all_reduce(&mut token, ReduceOp::Sum).unwrap();
    comm.barrier().unwrap();
    for len in [100, 16 << 10, (1 << 20) + 1, (18 << 20) + 4099] {
        let (host, expected) = (pattern(len, rank), pattern(len, peer));
        let device = DeviceBuffer::from_slice(&stream, &host).unwrap();
        let [mut first, mut second] = [(); 2].map(|()| DeviceBuffer::<u8>::zeroed(&stream, len).unwrap());
        let mut third = vec![0u8; len];
        let mut exchange = || {
            let mut group = comm.group();
            group.add(Call::send(&device, peer, 0));
            group.add(Call::recv(&mut first, peer, 0));
            group.add(Call::send(&host, peer, 1));
            group.add(Call::recv(&mut second, peer, 1));
            group.add(Call::send(&device, peer, 2));
            group.add(Call::recv(&mut third, peer, 2));
            group.run().unwrap();
            count("device registrations")
        };
        assert_eq!(exchange(), exchange(), "device buffers stay registered");
        assert!(
            [first.to_vec().unwrap(), second.to_vec().unwrap(), third].iter().all(|got| *got == expected)
        );
    }
    comm.close().unwrap();
    println!("{} device registrations, {} by DMA-BUF", count("device registrations"), count("DMA-BUFs"));
    assert_eq!(count("ended receives"), count("consumed receives"));
    assert!(count("accepted in a context") > 0);
    match argument {
        "unpacked" => {
            assert!(count("unpack rows") > 64 && count("flushes") == 0 && count("device handles") > 0)
        }
        // A real driver exports no DMA-BUF for the pooled memory that these buffers are.
        _ => assert!(count("flushes") > 64 && (count("DMA-BUFs") > 0 || has_real_gpu().is_ok())),
    }
}

/// The plugin aborts if an address is registered while a registration of its former memory stands.
fn reused_addresses(_: &str) {
    let ((comm, stream), len) = (join(), 1 << 20);
    let (peer, mut addresses) = (1 - comm.rank(), std::collections::BTreeSet::new());
    for round in 0..12 {
        // Sends and receives have a connection each.
        let sends = (round / 2 + comm.rank()).is_multiple_of(2);
        let mut data =
            DeviceBuffer::from_slice(&stream, &pattern(len, if sends { round } else { 99 })).unwrap();
        addresses.insert(data.as_ptr());
        if sends { comm.send(&data, peer, 0) } else { comm.recv(&mut data, peer, 0) }.unwrap();
        assert!(data.to_vec().unwrap() == pattern(len, round));
        drop(data);
        stream.synchronize().unwrap();
    }
    assert!(addresses.len() < 12 && count("device registrations") == 12, "{addresses:?}");
    comm.close().unwrap();
}

fn stray_page(kind: &str) {
    let ((comm, stream), len) = (join(), 64 << 10);
    let data = DeviceBuffer::from_slice(&stream, &vec![comm.rank() as u8 + 1; 2 * len]).unwrap();
    // SAFETY: it is the first half of the buffer, which nothing else uses meanwhile.
    let mut front = unsafe { oxcl::cuda::view(data.as_ptr(), len, stream.as_raw()) };
    let outcome = match (kind, comm.rank()) {
        ("send", 0) => comm.send(&front, 1, 0),
        ("send", _) => comm.recv(&mut front, 0, 0),
        _ => comm.broadcast(&mut front, 0),
    };
    let got = data.to_vec().unwrap();
    let outcome = outcome.and_then(|()| comm.check());
    if comm.rank() == 1 {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("a page outside its bounce buffer or the receive"), "{error}");
        assert!(got[..4096].iter().chain(&got[len..]).all(|&byte| byte == 2), "the page was written");
    }
    // Rank 0 stays until rank 1 has failed.
    assert!(comm.barrier().is_err());
}

/// The kernel that was queued to gather must spoil the output instead.
fn mismatch(_: &str) {
    let (comm, stream) = join();
    let mut data = DeviceBuffer::from_slice(&stream, &vec![1f32; 5000 + comm.rank()]).unwrap();
    // Set-up comes first, and rank 1 queues its call before the two can differ. Else that call might be refused.
    comm.broadcast(&mut DeviceBuffer::<f32>::zeroed(&stream, 1).unwrap(), 0).unwrap();
    stream.synchronize().unwrap();
    if comm.rank() == 0 {
        _ = comm.recv(&mut [0u8], 1, 0).and_then(|()| comm.broadcast(&mut data, 0));
    } else {
        comm.broadcast(&mut data, 0).unwrap();
        _ = comm.send(&[0u8], 0, 0);
    }
    let got = data.to_vec().unwrap();
    assert!(comm.rank() == 0 || got.iter().all(|value| value.is_nan()));
    let error = comm.close().unwrap_err().to_string();
    assert!(error.contains("5000") && error.contains("5001"), "{error}");
}

fn on_nccl(_: &str) {
    let (comm, stream) = join();
    for len in [1, 1000, 5_000_001] {
        let own: Vec<i32> = (0..len).map(|at| at * (comm.rank() as i32 + 1)).collect();
        let mut data = DeviceBuffer::from_slice(&stream, &own).unwrap();
        comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        assert!(data.to_vec().unwrap().into_iter().eq((0..len).map(|at| 3 * at)));
    }
    comm.close().unwrap();
}

pub fn register(suite: &mut Suite) {
    suite.scenario("plugin collectives", collectives);
    suite.scenario("plugin sends", sends);
    suite.scenario("reused addresses", reused_addresses);
    suite.scenario("stray page", stray_page);
    suite.scenario("plugin mismatch", mismatch);
    suite.scenario("nccl on the plugin", on_nccl);

    let unpacked = |scenario, ranks| unpacking(strict(native(scenario, ranks), "")).argument("unpacked");
    // The emulated GPU's memory is malloc's, which reuses addresses reliably only if it maps them.
    let reusing = strict(native("reused addresses", 2), "gpu").env("MALLOC_MMAP_THRESHOLD_", 1 << 19);
    let mut jobs = vec![
        ("collectives::through_the_host".to_owned(), strict(native("plugin collectives", 2), "gpu")),
        ("collectives::unpacked".to_owned(), unpacked("plugin collectives", 3)),
        (
            "collectives::unpacked_between_hosts".to_owned(),
            unpacked("plugin collectives", 4).env("OXCL_TRANSPORT", "auto").hosts(&[0, 1, 1, 2]),
        ),
        ("sends::flushed".to_owned(), strict(native("plugin sends", 2), "gpu")),
        ("sends::from_reused_addresses".to_owned(), reusing),
        ("sends::unpacked".to_owned(), unpacked("plugin sends", 2)),
        ("a_mismatch_spoils_what_was_to_be_gathered".to_owned(), unpacked("plugin mismatch", 2)),
    ];
    for (kind, mode) in
        [("send", "source"), ("send", "target"), ("broadcast", "source"), ("broadcast", "target")]
    {
        let job = unpacked("stray page", 2).argument(kind).env("STRICT_MODE", format!("stray-{mode}"));
        jobs.push((format!("a_stray_page_is_an_error::{kind}::{mode}"), job));
    }
    for (name, job) in jobs {
        add(suite, format!("plugins::{name}"), has_gpu, || drop(job.run()));
    }

    let real = || example(nccl("nccl on the plugin", 2)).env("NCCL_NET", "Example").env("NCCL_DEBUG", "INFO");
    // NCCL unpacks only in this protocol, and only where it thinks the card close enough to the GPU.
    let by_its_kernel = unpacking(real()).env("NCCL_PROTO", "Simple").env("NCCL_NET_GDR_LEVEL", "SYS");
    for (name, job, route) in
        [("all_reduce", real(), "via NET/Example/0"), ("unpack", by_its_kernel, "/0/GDRDMA")]
    {
        add(suite, format!("plugins::real_nccl::{name}"), has_nccl, move || {
            job.run().iter().for_each(|output| assert!(output.contains(route), "{output}"));
        });
    }
}
