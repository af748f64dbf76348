//! Buffers that a C program registers, on their way through the stand-in to NCCL.

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;

use oxcl::cuda::Stream;
use oxcl::{Communicator, Error};
use oxcl_cuda::Device;
use oxcl_nccl_sys::{Comm, DataType, RedOp, Status, UniqueId};
use oxcl_testkit::{Job, Suite};

use super::{expect, fake, job_of};
use crate::{add, has_nccl, nccl};

type Handle = *mut c_void;

const BYTES: usize = 4096;

fn stand_in() -> Result<PathBuf, String> {
    let path = std::env::current_exe().unwrap().with_file_name("libnccl.so");
    if path.exists() { Ok(path) } else { Err("gpu/check.sh builds the stand-in".to_owned()) }
}

/// Registers one buffer both ways and sums it. Prints the status of the first registration, and then the sum.
fn through_the_stand_in(_: &str) {
    let ours = Communicator::from_env().unwrap();
    let stream = Stream::for_rank(&ours).unwrap();
    let device = Device::open(stream.device()).unwrap();
    let _current = device.enter().unwrap();
    // SAFETY: the library is ours, these are the signatures of nccl.h, and every pointer is valid when it is used.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(stand_in().unwrap()).unwrap()));
        macro_rules! call {
            ($name:ident($($argument:expr => $type:ty),*)) => {
                library.get::<unsafe extern "C" fn($($type),*) -> Status>(stringify!($name)).unwrap()($($argument),*)
            };
        }
        let ok = |status| assert_eq!(status, Status::SUCCESS);
        let mut id = UniqueId([0; 128]);
        if ours.rank() == 0 {
            ok(call!(ncclGetUniqueId(&mut id => *mut UniqueId)));
        }
        ours.broadcast(&mut id.0, 0).unwrap();
        let (mut comm, rank): (Comm, _) = (null_mut(), ours.rank() as c_int);
        ok(call!(ncclCommInitRank(&mut comm => *mut Comm, 2 => c_int, id => UniqueId, rank => c_int)));
        let [mut buffer, mut plain, mut window]: [Handle; 3] = [null_mut(); 3];
        ok(call!(ncclMemAlloc(&mut buffer => *mut Handle, BYTES => usize)));
        let status = call!(ncclCommRegister(comm => Comm, buffer => Handle, BYTES => usize, &mut plain => *mut Handle));
        print!("status {} ", status.0);
        ok(call!(ncclCommWindowRegister(
            comm => Comm, buffer => Handle, BYTES => usize, &mut window => *mut Handle, 1 => c_int
        )));

        let (raw, mut value) = (oxcl_cuda::Stream::from_raw(device, stream.as_raw()), [21u8]);
        raw.copy_now(buffer as u64, value.as_ptr() as u64, 1).unwrap();
        ok(call!(ncclAllReduce(
            buffer => Handle, buffer => Handle, 1 => usize, DataType::UINT8 => DataType, RedOp::SUM => RedOp,
            comm => Comm, stream.as_raw() => Handle
        )));
        raw.copy_now(value.as_mut_ptr() as u64, buffer as u64, 1).unwrap();
        ok(call!(ncclCommDeregister(comm => Comm, plain => Handle)));
        ok(call!(ncclCommWindowDeregister(comm => Comm, window => Handle)));
        ok(call!(ncclCommDestroy(comm => Comm)));
        ok(call!(ncclMemFree(buffer => Handle)));
        println!("sum {}", value[0]);
    }
    ours.close().unwrap();
}

/// Rank 1 registers a window, which rank 0 never does. Prints the error.
fn alone(_: &str) {
    let comm = Communicator::from_env().unwrap();
    comm.prepare(comm.rank()).unwrap();
    if comm.rank() == 0 {
        return super::until_failed(&comm);
    }
    // SAFETY: the fake reads no buffer.
    let outcome = oxcl::internal::with_nccl(&comm, "registration", |nccl, raw| unsafe {
        nccl.ncclCommWindowRegister.unwrap()(raw, null_mut(), BYTES, &mut null_mut(), 0)
    });
    let Err(Error::Fault(fault)) = outcome else { panic!("{outcome:?}") };
    println!("{fault}");
}

pub fn register(suite: &mut Suite) {
    const SCENARIO: &str = "through the stand-in";
    suite.scenario(SCENARIO, through_the_stand_in);
    suite.scenario("alone", alone);
    let faked = |mode| job_of(SCENARIO, 2).env("FAKE_NCCL", mode).env("NCCL_SOCKET_IFNAME", "lo");
    let has_fake: fn() -> _ = || fake().and(stand_in()).map(drop);
    let cases: [(_, _, Job, _); 3] = [
        (
            "reaches_nccl",
            has_fake,
            faked("tells"),
            "Register:4096 WindowRegister:4096,1 AllReduce:1 Deregister:4096 WindowDeregister:4096 status 0",
        ),
        ("a_refusal_harms_nothing", has_fake, faked("registration fails"), "status 2 sum"),
        ("nccl", || stand_in().and(has_nccl()), nccl(SCENARIO, 2), "status 0 sum 42"),
    ];
    for (name, needs, job, expected) in cases {
        add(suite, format!("routing::registration::{name}"), needs, move || {
            let output = job.run().swap_remove(1);
            assert!(output.contains(expected), "{output}");
        });
    }
    let job = job_of("alone", 2).env("FAKE_NCCL", "call hangs").env("OXCL_TIMEOUT", 5);
    expect(suite, "registration::has_a_deadline", job, "waited 5.0s");
}
