//! Starts the ranks of a scenario as processes, and collects how they ended.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use oxcl::store::{ServerOptions, StoreServer};

use crate::suite::{ARGUMENT, SCENARIO};

/// Generous, because the machine may be busy with other tests.
const DEADLINE: Duration = Duration::from_secs(300);

/// Ranks to start, with a launcher's variables and a store on loopback.
#[derive(Debug, Clone)]
#[must_use]
pub struct Job {
    /// For each rank, its variables.
    variables: Vec<Vec<(String, String)>>,
    /// For each rank, the words in front of the program.
    wrappers: Vec<Vec<String>>,
    deadline: Duration,
}

impl Job {
    /// `ranks` ranks that run `scenario`.
    pub fn new(scenario: &str, ranks: usize) -> Self {
        let job = Self {
            variables: vec![Vec::new(); ranks],
            wrappers: vec![Vec::new(); ranks],
            deadline: DEADLINE,
        };
        let job = job.env(SCENARIO, scenario).env("WORLD_SIZE", ranks).env("OXCL_TIMEOUT", 120);
        job.env_by_rank("RANK", |rank| rank).env_by_rank("LOCAL_RANK", |rank| rank)
    }

    /// What the scenario is told.
    pub fn argument(self, argument: impl ToString) -> Self {
        self.env(ARGUMENT, argument)
    }

    /// Sets a variable on every rank. The last value given wins, also over the launcher's own.
    pub fn env(self, name: &str, value: impl ToString) -> Self {
        self.env_by_rank(name, |_| value.to_string())
    }

    /// Sets a variable to a value for each rank.
    pub fn env_by_rank<T: ToString>(mut self, name: &str, value: impl Fn(usize) -> T) -> Self {
        for (rank, variables) in self.variables.iter_mut().enumerate() {
            variables.push((name.to_owned(), value(rank).to_string()));
        }
        self
    }

    /// Has each rank count as being on the host of this number. [`Job::placement`] reads that back.
    pub fn hosts(self, hosts: &[usize]) -> Self {
        let list: Vec<_> = hosts.iter().map(usize::to_string).collect();
        self.env("TEST_HOSTS", list.join(",")).env_by_rank("OXCL_HOST_ID", |rank| hosts[rank])
    }

    /// In a rank: the host of each of the job's ranks.
    pub fn placement(ranks: usize) -> Vec<usize> {
        let parse = |list: String| list.split(',').map(|host| host.parse().unwrap()).collect();
        std::env::var("TEST_HOSTS").map_or(vec![0; ranks], parse)
    }

    /// Starts each rank through another program, such as `taskset`.
    pub fn wrapper(mut self, words: impl Fn(usize) -> Vec<String>) -> Self {
        self.wrappers = (0..self.wrappers.len()).map(words).collect();
        self
    }

    /// How long the ranks may take before the test fails.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Starts the ranks.
    pub fn spawn(self) -> Running {
        let store = StoreServer::bind("127.0.0.1:0", ServerOptions::default()).unwrap();
        let program = std::env::current_exe().unwrap().display().to_string();
        let start = |(variables, mut words): (Vec<(String, String)>, Vec<String>)| {
            words.push(program.clone());
            let (writer, log) = nameless_file();
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]).stdin(Stdio::null());
            command.stdout(writer.try_clone().unwrap()).stderr(writer);
            // The machine's choice of interface would take Gloo off loopback.
            command.env_remove("GLOO_SOCKET_IFNAME");
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", store.port().to_string());
            (command.env("TORCHELASTIC_USE_AGENT_STORE", "True").envs(variables).spawn().unwrap(), log)
        };
        let ranks = self.variables.into_iter().zip(self.wrappers).map(start).collect();
        Running { ranks, deadline: Instant::now() + self.deadline, store: Some(store) }
    }

    /// Runs the ranks, and returns what each printed. The test fails unless all succeed.
    pub fn run(self) -> Vec<String> {
        let mut running = self.spawn();
        let mut failed_at = None;
        running.until("the ranks to end", |running| {
            let ends = running.statuses();
            if ends.iter().flatten().any(|status| !status.success()) {
                failed_at.get_or_insert_with(Instant::now);
            }
            ends.iter().all(Option::is_some)
                || failed_at.is_some_and(|at| at.elapsed() > Duration::from_secs(2))
        });
        assert!(failed_at.is_none(), "a rank failed\n{}", running.report());
        running.wait().into_iter().map(|rank| rank.output).collect()
    }
}

/// A file that goes when it is closed: one handle to append to it, and one to read it.
fn nameless_file() -> (File, File) {
    let path = std::env::temp_dir().join(format!("oxcl-test-{}-{:x}", std::process::id(), fastrand::u64(..)));
    let handles =
        (File::options().append(true).create_new(true).open(&path).unwrap(), File::open(&path).unwrap());
    std::fs::remove_file(path).unwrap();
    handles
}

/// How one rank ended.
#[derive(Debug)]
pub struct Finished {
    /// Its exit status.
    pub status: ExitStatus,
    /// What it printed, on both streams.
    pub output: String,
}

/// Ranks that have been started. Dropping this kills those that are left.
pub struct Running {
    ranks: Vec<(Child, File)>,
    deadline: Instant,
    store: Option<StoreServer>,
}

impl Running {
    /// The process id of `rank`.
    pub fn pid(&self, rank: usize) -> u32 {
        self.ranks[rank].0.id()
    }

    /// Sends `signal` to `rank`, unless it has ended.
    #[cfg(unix)]
    pub fn signal(&mut self, rank: usize, signal: crate::Signal) {
        use rustix::process::{Pid, kill_process};
        if self.status(rank).is_none() {
            kill_process(Pid::from_child(&self.ranks[rank].0), signal).unwrap();
        }
    }

    /// Ends `rank` with no chance to say goodbye.
    pub fn kill(&mut self, rank: usize) {
        self.ranks[rank].0.kill().unwrap();
    }

    /// Ends the store, as if its host had died.
    pub fn stop_store(&mut self) {
        self.store = None;
    }

    /// How `rank` ended, if it has.
    pub fn status(&mut self, rank: usize) -> Option<ExitStatus> {
        self.ranks[rank].0.try_wait().unwrap()
    }

    fn statuses(&mut self) -> Vec<Option<ExitStatus>> {
        (0..self.ranks.len()).map(|rank| self.status(rank)).collect()
    }

    /// What `rank` has printed so far.
    pub fn output(&self, rank: usize) -> String {
        let (mut log, mut bytes) = (&self.ranks[rank].1, Vec::new());
        log.rewind().and_then(|()| log.read_to_end(&mut bytes)).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Every rank's state and output, for the message of a failed test.
    pub fn report(&mut self) -> String {
        let ends = self.statuses().into_iter().enumerate();
        let state = |end: Option<ExitStatus>| end.map_or("running".to_owned(), |status| status.to_string());
        ends.map(|(rank, end)| format!("--- rank {rank} ({})\n{}", state(end), self.output(rank))).collect()
    }

    /// Waits for `condition`. At the deadline, the test fails, saying that it waited for `what`.
    pub fn until(&mut self, what: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        while !condition(self) {
            assert!(Instant::now() < self.deadline, "gave up waiting for {what}\n{}", self.report());
            std::thread::sleep(Duration::from_millis(3));
        }
    }

    /// Waits until `rank` has printed `text`.
    pub fn expect(&mut self, rank: usize, text: &str) {
        self.until(text, |running| running.status(rank).is_some() || running.output(rank).contains(text));
        assert!(self.output(rank).contains(text), "rank {rank} ended without {text:?}\n{}", self.report());
    }

    /// Waits for all ranks, however they end.
    pub fn wait(mut self) -> Vec<Finished> {
        self.until("the ranks to end", |running| running.statuses().iter().all(Option::is_some));
        let ends = self.statuses().into_iter().flatten().enumerate();
        ends.map(|(rank, status)| Finished { status, output: self.output(rank) }).collect()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        for (child, _) in &mut self.ranks {
            _ = child.kill();
            _ = child.wait();
        }
    }
}
