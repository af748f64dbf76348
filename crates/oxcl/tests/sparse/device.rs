//! The sparse all-reduce on device memory, against the reference that the host is held to.

mod cases;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Communicator, DataType};
use oxcl_testkit::Suite;

use crate::{OnDevice, add, has_gpu, has_nccl, native, nccl};

pub fn register(suite: &mut Suite) {
    suite.scenario("sparse", |argument| {
        let comm = Communicator::from_env().unwrap();
        let space = OnDevice::new(Stream::for_rank(&comm).unwrap(), argument == "default stream");
        cases::refusals_change_nothing(&comm, &space);
        // NCCL has an order of its own, and its own NaNs.
        let integers = [DataType::I8, DataType::U32, DataType::I64];
        cases::match_the_reference(
            &comm,
            &space,
            if argument == "nccl" { &integers } else { &cases::TYPES },
            60,
        );
        comm.close().unwrap();
    });
    add(suite, "sparse::1_rank", has_gpu, || drop(native("sparse", 1).run()));
    add(suite, "sparse::3_ranks", has_gpu, || {
        drop(native("sparse", 3).env("OXCL_DEVICE_PATH", "kernels").run())
    });
    add(suite, "sparse::2_hosts", has_gpu, || {
        native("sparse", 3).hosts(&[0, 1, 0]).argument("default stream").run();
    });
    add(suite, "sparse::any_launch_shape", has_gpu, || {
        let job = native("sparse", 4)
            .env_by_rank("NCCL_ALL_REDUCE_SPARSE_BLOCK_NUM_THREAD_BLOCKS", |rank| [1, 3, 256, -1][rank]);
        job.env_by_rank("NCCL_ALL_REDUCE_SPARSE_BLOCK_THREAD_BLOCK_SIZE", |rank| [7, 1024, 100, -1][rank])
            .run();
    });
    add(suite, "sparse::nccl", has_nccl, || drop(nccl("sparse", 2).argument("nccl").run()));
    suite.scenario("sparse mismatch", fails_when_the_types_differ);
    add(suite, "sparse::fails_when_the_types_differ", has_gpu, || drop(native("sparse mismatch", 2).run()));
}

/// So small a call goes straight to the GPU, which is where the difference shows.
fn fails_when_the_types_differ(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let stream = Stream::for_rank(&comm).unwrap();
    fn sum<T: oxcl::Element>(comm: &Communicator, stream: &Stream) -> oxcl::Result<()> {
        let values = DeviceBuffer::<T>::zeroed(stream, 4)?;
        comm.sparse_all_reduce(&values, &[0i64], 4, &mut DeviceBuffer::<T>::zeroed(stream, 100)?)
    }
    let error =
        if comm.rank() == 0 { sum::<f32>(&comm, &stream) } else { sum::<i32>(&comm, &stream) }.unwrap_err();
    assert!(error.cause().is_some(), "{error}");
    stream.synchronize().unwrap();
}
