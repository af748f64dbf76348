//! One program under each launcher, and restarts.

use oxcl::store::{ServerOptions, StoreServer};
use oxcl_testkit::Network;

use crate::*;

/// The variables by which the harness plays the launcher.
const HARNESS: &str = "RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_USE_AGENT_STORE";

pub fn register(suite: &mut Suite) {
    suite.scenario("command", |_| std::process::exit(oxcl_cli::main(std::env::args()).into()));
    suite.scenario("flaky", flaky);
    suite.scenario("rejoin", |_| {
        println!("started");
        while Communicator::from_env().and_then(|comm| check_sums(&comm, 1000, 0)).is_ok() {}
    });
    tests!(suite; two_jobs_of_oxcl_run_never_mix, slurm_on_one_host, a_store_outlives_20_restarts);
    tests!(suite, if Network::possible; slurm_on_two_hosts);
    tests!(suite, if || has(&["python3", "-c", "import importlib.util as u; assert u.find_spec('torch')"]); torchrun);
    tests!(suite, if || mpiexec("openmpi").map(drop); open_mpi);
    tests!(suite, if || mpiexec("mpich").map(drop); mpich);
}

/// Runs `launcher` on this program, without the harness's variables, and returns what all its ranks printed.
fn launch(scenario: &str, argument: &str, launcher: Vec<String>) -> String {
    let names = words(HARNESS);
    let clean: Vec<_> =
        words("env").into_iter().chain(names.iter().map(|name| format!("-u{name}"))).collect();
    Job::new(scenario, 1).argument(argument).wrapper(|_| [&clean[..], &launcher].concat()).run().remove(0)
}

/// Two jobs of 3 ranks at the same time.
fn two_jobs(scenario: &str, launcher: Vec<String>) {
    std::thread::scope(|scope| {
        for argument in ["salt=100", "salt=200"] {
            let launcher = launcher.clone();
            scope.spawn(move || assert_all_right(&launch(scenario, argument, launcher), 1));
        }
    });
}

#[track_caller]
fn assert_all_right(output: &str, times: usize) {
    let right = |rank| output.matches(&format!("rank {rank} of 3 is right")).count() == times;
    assert!((0..3).all(right), "{output}");
}

fn two_jobs_of_oxcl_run_never_mix() {
    let oxcl = std::env::current_exe().unwrap().display().to_string();
    two_jobs("command", [vec![oxcl], words("run -n 3 -- env TEST_SCENARIO=sum")].concat());
}

/// The first attempt loses a rank during start-up, and the second loses rank 0 after it.
fn flaky(_: &str) {
    let number = |name| std::env::var(name).unwrap().parse::<u32>().unwrap();
    let attempt = number("TORCHELASTIC_RESTART_COUNT");
    if (attempt, number("RANK")) == (0, 2) {
        std::thread::sleep(Duration::from_millis(300));
        std::process::exit(3);
    }
    or_exit(|| {
        let comm = Communicator::from_env()?;
        check_sums(&comm, 1000, attempt)?;
        comm.barrier()?;
        if (attempt, comm.rank()) == (1, 0) {
            std::process::exit(3);
        }
        comm.barrier().and_then(|()| comm.close())
    });
}

fn torchrun() {
    let launcher = "python3 -m torch.distributed.run --nproc-per-node 3 --max-restarts 2 --local-addr 127.0.0.1 \
                    --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --no-python";
    assert_all_right(&launch("flaky", "", words(launcher)), 2);
}

/// The launcher of an MPI that the benchmarks have installed.
fn mpiexec(package: &str) -> Result<String, String> {
    let folders = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/peers"));
    let folders = folders.into_iter().flatten().flatten();
    let own = folders.filter(|folder| folder.file_name().to_string_lossy().starts_with(package));
    let found = own.map(|folder| folder.path().join("bin/mpiexec")).find(|program| program.exists());
    found
        .map(|program| program.display().to_string())
        .ok_or(format!("no {package}: run `python3 -m bench install`"))
}

fn open_mpi() {
    let flags = words("--allow-run-as-root --oversubscribe --bind-to none -n 3");
    two_jobs("sum", [vec![mpiexec("openmpi").unwrap()], flags].concat());
}

fn mpich() {
    two_jobs("sum", [vec![mpiexec("mpich").unwrap()], words("-launcher fork -iface lo -n 3")].concat());
}

/// Replaces torchrun's variables by those that `srun` documents.
fn as_srun(job: Job, ranks: usize, nodes: usize, list: &str) -> Job {
    let names = words(HARNESS);
    let job = names.iter().fold(job, |job, name| job.env(name, ""));
    let job = job.env_by_rank("SLURM_PROCID", |rank| rank).env_by_rank("SLURM_LOCALID", |rank| rank / nodes);
    let job = job.env("SLURM_JOB_ID", std::process::id()).env("SLURM_STEP_ID", 0).env("SLURM_NTASKS", ranks);
    job.env("SLURM_STEP_NUM_TASKS", ranks).env("SLURM_STEP_NUM_NODES", nodes).env("SLURM_STEP_NODELIST", list)
}

fn slurm_on_one_host() {
    assert_all_right(&as_srun(Job::new("sum", 3), 3, 1, "localhost").run().concat(), 1);
}

fn slurm_on_two_hosts() {
    let network = Network::new(2).connect("eth0", |host| format!("10.77.0.{}/24", host + 1));
    (0..2).for_each(|host| drop(network.shell(host, "echo 10.77.0.1 host0 >/etc/hosts")));
    assert_all_right(&as_srun(network.job("sum", &[0, 1, 0], ""), 3, 2, "host[0-1]").run().concat(), 1);
}

/// Ranks that form groups without end are killed at a random moment, and others take their place.
fn a_store_outlives_20_restarts() {
    let store = StoreServer::bind("127.0.0.1:0", ServerOptions::default()).unwrap();
    let mut random = fastrand::Rng::with_seed(4);
    for round in 1..=20 {
        let transport = ["shm", "tcp"][round % 2];
        let job = |scenario| {
            Job::new(scenario, 3).env("MASTER_PORT", store.port()).env("OXCL_TRANSPORT", transport)
        };
        let mut doomed = job("rejoin").spawn();
        doomed.expect(0, ["started", "is right"][round / 2 % 2]);
        std::thread::sleep(Duration::from_micros(random.u64(..10_000)));
        drop(doomed);
        assert_all_right(&job("sum").argument(format!("salt={round}")).run().concat(), 1);
    }
}
