//! Hosts that are short of something: shared memory, system calls, cores, descriptors or address space.

#![allow(unsafe_code)]

use std::fs::File;
use std::path::PathBuf;

use oxcl_testkit::Network;

use crate::*;

pub fn register(suite: &mut Suite) {
    suite.scenario("no_reads", |options| {
        deny_reads_of_other_processes();
        sum(options);
    });
    suite.scenario("small_calls", small_calls);
    suite.scenario("short_at_start", short_at_start);
    suite.scenario("short_at_first_use", short_at_first_use);
    tests!(suite, if Network::possible; dev_shm_does_not_matter);
    tests!(suite, if || Quota::new("trial").map(drop); a_cpu_quota_causes_no_collapse);
    tests!(suite;
        no_cross_process_reads,
        more_ranks_than_cores,
        descriptors_run_out_at_start_up,
        memory_runs_out_at_start_up,
        a_limit_is_hit_at_first_use_of_a_link,
    );
}

fn dev_shm_does_not_matter() {
    let network = Network::new(1);
    for options in ["size=64m", "size=1m", "ro"] {
        network.shell(0, &format!("mount -t tmpfs -o {options} none /dev/shm"));
        let job = network.job("sum", &[0; 8], "127.0.0.1").env("OXCL_TRANSPORT", "shm");
        job.argument(format!("count={}", 32 << 20)).run();
    }
}

/// As a container's filter does.
fn deny_reads_of_other_processes() {
    let step =
        |code: u32, skip_if: u8, k: u32| libc::sock_filter { code: code as u16, jt: skip_if, jf: 0, k };
    let equals = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(equals, 2, libc::SYS_process_vm_readv as u32),
        step(equals, 1, libc::SYS_process_vm_writev as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the filter, and the read is of no bytes.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &raw const filter),
            0
        );
        assert_eq!(libc::process_vm_readv(libc::getpid(), std::ptr::null(), 0, std::ptr::null(), 0, 0), -1);
    }
}

fn no_cross_process_reads() {
    for ranks in [2, 3] {
        Job::new("no_reads", ranks).env("OXCL_TRANSPORT", "shm").argument("count=8000000").run();
    }
}

/// Ranks that spun away their time slices would need milliseconds of processor time for each call.
fn small_calls(_: &str) {
    let comm = Communicator::from_env().unwrap();
    for call in 0..10_000 {
        let mut value = [call];
        comm.all_reduce(&mut value, ReduceOp::Sum).unwrap();
        assert_eq!(value, [call * comm.world_size() as u32]);
    }
    comm.close().unwrap();
    let mut used = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `used` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut used) };
    assert!(used.tv_sec < 5, "{} s of processor time", used.tv_sec);
}

fn more_ranks_than_cores() {
    // SAFETY: it takes no arguments.
    let core = unsafe { libc::sched_getcpu() };
    Job::new("small_calls", 8).wrapper(|_| words(&format!("taskset -c {core}"))).run();
}

/// A cgroup below this process's own, with half a core's worth of time.
struct Quota(PathBuf);

impl Quota {
    fn new(name: &str) -> Result<Self, String> {
        let own = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let path = |controller: &str| {
            let mut lines = own.lines().map(|line| line.splitn(3, ':').collect::<Vec<_>>());
            lines.find(|line| line[1].split(',').any(|each| each == controller)).map(|line| line[2])
        };
        let (parent, file) = match path("cpu") {
            Some(path) => (format!("/cpu{path}"), "cpu.cfs_quota_us"),
            None => (path("").unwrap_or_default().to_owned(), "cpu.max"),
        };
        let quota = Self(format!("/sys/fs/cgroup{parent}/oxcl-test-{}-{name}", std::process::id()).into());
        let made = std::fs::create_dir(&quota.0).and_then(|()| std::fs::write(quota.0.join(file), "50000"));
        made.map(|()| quota).map_err(|error| format!("cannot make a cgroup with a CPU quota: {error}"))
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        _ = std::fs::remove_dir(&self.0);
    }
}

fn a_cpu_quota_causes_no_collapse() {
    let quota = Quota::new("job").unwrap();
    let enter = after(&format!("echo $$ >{}/cgroup.procs", quota.0.display()));
    for ranks in [2, 8] {
        Job::new("small_calls", ranks).wrapper(|_| enter.clone()).run();
    }
}

fn set_limit(resource: libc::c_int, limit: u64) {
    let limit = libc::rlimit { rlim_cur: limit, rlim_max: limit };
    // SAFETY: the argument is a valid limit.
    assert_eq!(unsafe { libc::setrlimit(resource as _, &limit) }, 0);
}

/// Leaves this process what `shortage` says: `files N` descriptors, or `memory N` KiB of address space.
fn run_short(shortage: &str) {
    let (what, left) = shortage.split_once(' ').unwrap();
    let left: usize = left.parse().unwrap();
    if what == "files" {
        set_limit(libc::RLIMIT_NOFILE as _, 128);
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        hoard.truncate(hoard.len() - left);
        hoard.leak();
    } else {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let used = status.lines().find_map(|line| line.strip_prefix("VmSize:")).unwrap();
        set_limit(libc::RLIMIT_AS as _, (words(used)[0].parse::<u64>().unwrap() + left as u64) << 10);
    }
}

/// A rank that fails stays alive, so that it is not its exit that frees the others.
fn short_at_start(shortage: &str) {
    if !shortage.is_empty() {
        run_short(shortage);
    }
    let comm = Communicator::from_env();
    let outcome = comm.as_ref().map_err(Error::clone).and_then(|comm| check_sums(comm, 1000, 0));
    outcome.unwrap_or_else(|error| print_error(&error));
    println!("over");
    stay();
}

/// Returns whether rank `short` failed. If so it named `limit`, and any other rank that failed blamed it.
fn fails_well(job: Job, ranks: usize, short: usize, limit: &str) -> bool {
    let mut running = job.deadline(BEFORE_TIMEOUT).spawn();
    (0..ranks).for_each(|rank| running.expect(rank, "over"));
    let failed: Vec<_> = (0..ranks).filter(|&rank| running.output(rank).contains("blames")).collect();
    for &rank in &failed {
        let wanted = if rank == short { limit.to_owned() } else { format!("blames [{short}]") };
        assert!(running.output(rank).contains(&wanted), "expected {wanted:?}\n{}", running.report());
    }
    !failed.is_empty()
}

fn starts_badly(short: usize, shortage: String, limit: &str) -> bool {
    let job = Job::new("short_at_start", 3)
        .env_by_rank("TEST_ARGUMENT", |rank| if rank == short { &shortage } else { "" });
    fails_well(job, 3, short, limit)
}

/// With none at all, a rank cannot reach the store, and is missing at the others' timeout.
fn descriptors_run_out_at_start_up() {
    for short in [0, 2] {
        let failed: Vec<_> =
            (1..=40).map(|left| starts_badly(short, format!("files {left}"), "ulimit -n")).collect();
        assert!(failed[0] && !failed[39], "{failed:?}");
    }
}

fn memory_runs_out_at_start_up() {
    let failed =
        [1, 3, 5, 7, 9, 1000].map(|left| starts_badly(1, format!("memory {}", left << 10), "ulimit -v"));
    assert!(failed[0] && !failed[5], "{failed:?}");
}

/// Rank 1 runs short after start-up. Then rank 0 sends to it, while it `calls`, `listens` to anyone, or `idles`.
fn short_at_first_use(argument: &str) {
    let (part, shortage) = argument.split_once(' ').unwrap();
    let (comm, mut data) = (Communicator::from_env().unwrap(), vec![0_u8; 100_000]);
    comm.barrier().unwrap();
    if comm.rank() == 1 {
        run_short(shortage);
    }
    let outcome = comm.barrier().and_then(|()| match (comm.rank(), part) {
        (0, _) => comm.send(&data[..], 1, 0),
        (_, "calls") => comm.recv(&mut data[..], 0, 0),
        (_, "listens") => comm.recv_any(&mut data[..], 0).map(drop),
        _ => Ok(()),
    });
    outcome.unwrap_or_else(|error| print_error(&error));
    println!("over");
    stay();
}

fn a_limit_is_hit_at_first_use_of_a_link() {
    for part in ["calls", "listens", "idles"] {
        for (transport, shortage, limit) in [
            ("shm", "files 0", "ulimit -n"),
            ("tcp", "files 0", "ulimit -n"),
            ("shm", "memory 200", "ulimit -v"),
        ] {
            let job = Job::new("short_at_first_use", 2).env("OXCL_TRANSPORT", transport);
            assert!(fails_well(job.argument(format!("{part} {shortage}")), 2, 1, limit), "{part} {shortage}");
        }
    }
}
