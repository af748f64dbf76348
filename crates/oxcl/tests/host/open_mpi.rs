//! Results on integers against Open MPI's. Each rank of a real `mpirun` gives both libraries the same data.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use oxcl::{Call, Communicator, Element, ReduceOp};
use oxcl_testkit::{Job, Suite};

const OPS: [(ReduceOp, &str); 7] = [
    (ReduceOp::Sum, "sum"),
    (ReduceOp::Product, "prod"),
    (ReduceOp::Max, "max"),
    (ReduceOp::Min, "min"),
    (ReduceOp::BitAnd, "band"),
    (ReduceOp::BitOr, "bor"),
    (ReduceOp::BitXor, "bxor"),
];

/// Where the benchmarks install it, or else the prefix in `TEST_OPEN_MPI`.
fn prefix() -> Result<PathBuf, String> {
    let peers = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/peers");
    let installed = std::fs::read_dir(peers).into_iter().flatten().flatten();
    let installed = installed.filter(|entry| entry.file_name().to_string_lossy().starts_with("openmpi-"));
    let mut prefixes = std::env::var_os("TEST_OPEN_MPI")
        .map(PathBuf::from)
        .into_iter()
        .chain(installed.map(|entry| entry.path()));
    let missing = "Open MPI is not installed: run `python3 -m bench install`";
    prefixes.find(|prefix| prefix.join("bin/mpirun").exists()).ok_or_else(|| missing.to_owned())
}

pub fn register(suite: &mut Suite) {
    suite.scenario("open mpi", rank);
    for ranks in [2, 5] {
        suite.test_if(
            format!("integers_equal_open_mpi::{ranks}_ranks"),
            || prefix().map(drop),
            move || {
                let prefix = prefix().unwrap().display().to_string();
                let flags = format!("--allow-run-as-root --oversubscribe --bind-to none -n {ranks}");
                let launcher = |_| {
                    [format!("{prefix}/bin/mpirun")]
                        .into_iter()
                        .chain(flags.split(' ').map(String::from))
                        .collect()
                };
                let job = Job::new("open mpi", 1).argument(&prefix).wrapper(launcher);
                let job = job.env("OMPI_MCA_pml", "ob1").env("OMPI_MCA_btl", "self,sm");
                // Its AVX kernels saturate 8-bit sums, where its plain ones wrap.
                let job = job.env("OMPI_MCA_op", "^avx");
                let output = job.env("OMPI_MCA_mpi_yield_when_idle", 1).run().concat();
                assert_eq!(output.matches("all equal").count(), ranks, "{output}");
            },
        );
    }
}

struct Mpi(Library);

/// Calls a function of MPI, whose type is taken from the arguments.
macro_rules! mpi {
    ($mpi:expr, $name:ident($($argument:expr),*)) => {{
        // SAFETY: each use passes what the MPI standard declares, and buffers of the lengths that it gives.
        let status = unsafe {
            let function = $mpi.0.get::<unsafe extern "C" fn($(mpi!(@type $argument)),*) -> c_int>(stringify!($name).as_bytes());
            function.unwrap()($($argument),*)
        };
        assert_eq!(status, 0, stringify!($name));
    }};
    (@type $argument:expr) => { _ };
}

impl Mpi {
    /// Open MPI's handles are the addresses of its variables.
    fn handle(&self, name: &str) -> *mut c_void {
        // SAFETY: only the address is taken.
        unsafe { *self.0.get::<*mut c_void>(format!("ompi_mpi_{name}").as_bytes()).unwrap() }
    }
}

fn rank(prefix: &str) {
    // SAFETY: loading Open MPI has no precondition.
    let mpi =
        Mpi(unsafe { Library::open(Some(format!("{prefix}/lib/libmpi.so.40")), RTLD_NOW | RTLD_GLOBAL) }
            .unwrap());
    let (mut rank, mut ranks, nothing): (c_int, c_int, *mut c_void) = (0, 0, std::ptr::null_mut());
    mpi!(mpi, MPI_Init(nothing, nothing));
    mpi!(mpi, MPI_Comm_rank(mpi.handle("comm_world"), &raw mut rank));
    mpi!(mpi, MPI_Comm_size(mpi.handle("comm_world"), &raw mut ranks));
    let comm = Communicator::builder().rank(rank as usize, ranks as usize).build().unwrap();
    for (seed, most) in [(1, 3), (2, 300), (3, 30_000)] {
        compare::<i8>(&mpi, &comm, "int8_t", seed, most);
        compare::<u8>(&mpi, &comm, "uint8_t", seed, most);
        compare::<i32>(&mpi, &comm, "int32_t", seed, most);
        compare::<u32>(&mpi, &comm, "uint32_t", seed, most);
        compare::<i64>(&mpi, &comm, "int64_t", seed, most);
        compare::<u64>(&mpi, &comm, "uint64_t", seed, most);
    }
    comm.close().unwrap();
    mpi!(mpi, MPI_Finalize());
    println!("all equal");
    // Its threads may outlive this function.
    std::mem::forget(mpi);
}

/// MPI's counts and displacements, for parts that follow each other.
fn layout(parts: &[usize]) -> [Vec<c_int>; 2] {
    let counts: Vec<_> = parts.iter().map(|&count| count as c_int).collect();
    let starts = (0..parts.len()).map(|part| counts[..part].iter().sum()).collect();
    [counts, starts]
}

/// Makes every call in both libraries, with parts of up to `most` elements.
fn compare<T: Element + PartialEq>(mpi: &Mpi, comm: &Communicator, name: &str, seed: u64, most: usize) {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let mut shared = Rng::with_seed(seed << 8 | T::DTYPE as u64);
    let (each, root) = (shared.usize(1..=most), shared.usize(..ranks));
    let between: Vec<Vec<_>> =
        (0..ranks).map(|_| (0..ranks).map(|_| shared.usize(..=most)).collect()).collect();
    let (parts, sent, received) =
        (&between[0], &between[rank], between.iter().map(|from| from[rank]).collect::<Vec<_>>());
    let (whole, own, [total, total_sent, total_received]) =
        (each * ranks, parts[rank], [parts, sent, &received].map(|parts| parts.iter().sum::<usize>()));
    let mut input = vec![T::zeroed(); most * ranks];
    Rng::with_seed(shared.u64(..) ^ rank as u64).fill(bytemuck::cast_slice_mut(&mut input));

    let (world, ty, from) = (mpi.handle("comm_world"), mpi.handle(name), input.as_ptr());
    let (n, all, at, mine) = (each as c_int, whole as c_int, root as c_int, own as c_int);
    let layouts = [parts, sent, &received].map(|parts| layout(parts));
    let [[counts, starts], [sent_counts, sent_starts], [received_counts, received_starts]] =
        layouts.each_ref().map(|layout| layout.each_ref().map(|list| list.as_ptr()));
    // Both outputs start as this rank's input, so a buffer that a call must leave alone is compared too.
    macro_rules! same {
        ($what:expr, $len:expr, |$out:ident| $ours:expr, $function:ident $arguments:tt) => {{
            let (mut ours, mut theirs) = (input.clone(), input.clone());
            let $out = &mut ours[..$len];
            comm.run($ours).unwrap();
            let $out = theirs.as_mut_ptr();
            mpi!(mpi, $function $arguments);
            assert!(ours == theirs, "rank {rank} differs from {} ({}, {name}, seed {seed})", stringify!($function), $what);
        }};
    }
    for (op, what) in OPS {
        let theirs = mpi.handle(&format!("op_{what}"));
        same!(
            what,
            whole,
            |out| Call::all_reduce_into(&input[..whole], out, op),
            MPI_Allreduce(from, out, all, ty, theirs, world)
        );
        same!(
            what,
            whole,
            |out| Call::reduce_into(&input[..whole], out, op, root),
            MPI_Reduce(from, out, all, ty, theirs, at, world)
        );
        same!(
            what,
            each,
            |out| Call::reduce_scatter(&input[..whole], out, op),
            MPI_Reduce_scatter_block(from, out, n, ty, theirs, world)
        );
        same!(
            what,
            own,
            |out| Call::reduce_scatter_v(&input[..total], parts, out, op),
            MPI_Reduce_scatter(from, out, counts, ty, theirs, world)
        );
    }
    let what = "no op";
    same!(what, whole, |out| Call::broadcast(out, root), MPI_Bcast(out, all, ty, at, world));
    same!(
        what,
        whole,
        |out| Call::all_gather(&input[..each], out),
        MPI_Allgather(from, n, ty, out, n, ty, world)
    );
    same!(
        what,
        whole,
        |out| Call::all_to_all(&input[..whole], out),
        MPI_Alltoall(from, n, ty, out, n, ty, world)
    );
    same!(
        what,
        whole,
        |out| Call::gather(&input[..each], out, root),
        MPI_Gather(from, n, ty, out, n, ty, at, world)
    );
    same!(
        what,
        each,
        |out| Call::scatter(&input[..whole], out, root),
        MPI_Scatter(from, n, ty, out, n, ty, at, world)
    );
    same!(
        what,
        total,
        |out| Call::all_gather_v(&input[..own], out, parts),
        MPI_Allgatherv(from, mine, ty, out, counts, starts, ty, world)
    );
    same!(
        what,
        total,
        |out| Call::gather_v(&input[..own], out, parts, root),
        MPI_Gatherv(from, mine, ty, out, counts, starts, ty, at, world)
    );
    same!(
        what,
        own,
        |out| Call::scatter_v(&input[..total], parts, out, root),
        MPI_Scatterv(from, counts, starts, ty, out, mine, ty, at, world)
    );
    same!(
        what,
        total_received,
        |out| Call::all_to_all_v(&input[..total_sent], sent, out, &received),
        MPI_Alltoallv(from, sent_counts, sent_starts, ty, out, received_counts, received_starts, ty, world)
    );
}
