//! Seeded rounds of random faults over random calls: no hang, no wrong result as a success, nothing left behind.
//!
//! `CHAOS_ROUNDS` says how many to run, and `CHAOS_FIRST` the seed of the first.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use oxcl::{CallKind, Cause, Communicator, DataType, OpKind, Result};
use oxcl_testkit::{Case, Host, Running, Signal, Suite, conformance};

use crate::{SHORT, job, os, state, sum, survivors_agree, until_it_fails, verdict};

const CALLS: usize = 12;
/// Most of a round with a frozen rank is spent waiting.
const AT_ONCE: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    Kill,
    Freeze,
    Cut,
    Mismatch,
}

#[derive(Debug)]
struct Round {
    seed: u64,
    ranks: usize,
    transport: &'static str,
    fault: Fault,
    victim: usize,
    /// The fault comes `delay` after the victim has reached this call.
    call: usize,
    delay: Duration,
    /// A rank that dies `delay` into the shrink.
    second_victim: Option<usize>,
}

impl Round {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let ranks = random.usize(3..=8);
        let victim = random.usize(..ranks);
        let other = (victim + random.usize(1..ranks)) % ranks;
        Self {
            seed,
            ranks,
            transport: random.choice(["shm", "tcp"]).unwrap(),
            fault: [Fault::Kill, Fault::Freeze, Fault::Cut, Fault::Mismatch][seed as usize % 4],
            victim,
            call: random.usize(..CALLS),
            delay: Duration::from_micros(random.u64(..2000)),
            second_victim: (ranks > 3 && random.u8(..3) == 0).then_some(other),
        }
    }

    fn lost(&self) -> Vec<usize> {
        let first = matches!(self.fault, Fault::Kill | Fault::Freeze).then_some(self.victim);
        first.into_iter().chain(self.second_victim).collect()
    }

    fn different(&self, case: Case) -> Case {
        match self.seed / 4 % 3 {
            0 if case.kind.has_root() => Case { root: (case.root + 1) % self.ranks, ..case },
            0 | 1 if !case.uneven => Case { count: case.count + 1, ..case },
            _ => Case::new(CallKind::Barrier, DataType::U8, OpKind::Sum, 0),
        }
    }

    fn strike(&self) -> std::thread::JoinHandle<()> {
        let (fault, seed) = (self.fault, self.seed);
        os::after(self.delay, move || match fault {
            Fault::Kill => os::die(),
            Fault::Freeze => os::freeze(),
            Fault::Cut => Rng::with_seed(seed).choice(os::links()).into_iter().for_each(os::cut),
            Fault::Mismatch => {}
        })
    }

    /// Makes calls, and checks each that succeeds, until the fault is found. A cut link may never be missed.
    fn suffer(&self, comm: &Communicator) -> Result<()> {
        let (placement, mut striking) = (vec![0; self.ranks], None);
        let cases = conformance::random(self.ranks, CALLS, 1 << 20, self.seed);
        let outcome = cases.into_iter().enumerate().try_for_each(|(call, mut case)| {
            if (comm.rank(), call) == (self.victim, self.call) {
                striking = Some(self.strike());
                case = if self.fault == Fault::Mismatch { self.different(case) } else { case };
            }
            case.try_check(comm, &Host, &placement)
        });
        striking.into_iter().for_each(|thread| thread.join().unwrap());
        outcome?;
        if self.fault == Fault::Cut { sum(comm, 1000) } else { until_it_fails(|| sum(comm, 1000)) }
    }

    fn judge(&self, cause: &Cause) {
        let right = match (self.fault, cause) {
            (Fault::Kill, Cause::Dead { ranks }) | (Fault::Freeze, Cause::Silent { ranks, .. }) => {
                *ranks == [self.victim]
            }
            (Fault::Mismatch, Cause::Mismatch { sides }) => {
                sides.iter().any(|side| side.ranks == [self.victim])
            }
            (Fault::Cut, Cause::Broken { .. } | Cause::Aborted { .. }) => true,
            (Fault::Cut, Cause::Dead { ranks }) => self.second_victim.is_some_and(|rank| *ranks == [rank]),
            _ => false,
        };
        assert!(right, "the verdict is wrong: {cause}");
    }

    fn play(&self) {
        let first = Communicator::from_env().unwrap();
        let outcome = self.suffer(&first);
        if (self.fault, first.rank()) == (Fault::Freeze, self.victim) {
            // If it froze before any link opened, it only learns that the others are gone.
            assert!(outcome.is_err() && first.shrink().ok().is_none_or(|alone| alone.world_size() == 1));
            return println!("refused");
        }
        if self.second_victim == Some(first.rank()) {
            os::after(self.delay, || os::die());
            let _next = first.shrink();
            os::hang();
        }
        let mut comm = first.shrink().unwrap();
        self.judge(&verdict(first.check()));
        let mut members = comm.former_ranks().unwrap().to_vec();
        state(format!("{members:?}"));
        if sum(&comm, 1000).is_err() && self.second_victim.is_some_and(|rank| members.contains(&rank)) {
            comm = comm.shrink().unwrap();
            members = comm.former_ranks().unwrap().iter().map(|&rank| members[rank]).collect();
        }
        assert_eq!(members, Vec::from_iter((0..self.ranks).filter(|rank| !self.lost().contains(rank))));
        conformance::check(&comm, &Host, &conformance::random(members.len(), 3, 1 << 16, !self.seed));
        comm.close().unwrap();
    }

    fn run(&self, folder: &Path) {
        let peer_timeout = (self.fault == Fault::Freeze).then_some(SHORT);
        let job = job("chaos", self.ranks, self.transport, peer_timeout).argument(self.seed);
        let mut running = job.env("TMPDIR", folder.display()).spawn();
        survivors_agree(&mut running, self.ranks, &self.lost());
        if self.fault == Fault::Freeze {
            holds_nothing_lasting(&running, self.victim);
            running.signal(self.victim, Signal::CONT);
            running.expect(self.victim, "refused");
        }
        running.wait();
    }
}

/// Fails if a frozen rank has a child, or has written anything that would outlive it.
fn holds_nothing_lasting(running: &Running, rank: usize) {
    let process = PathBuf::from(format!("/proc/{}", running.pid(rank)));
    let read = |file: &str| std::fs::read_to_string(process.join(file)).unwrap_or_default();
    let maps = read("maps");
    let mut shared = maps.lines().filter(|line| line.contains(" rw-s "));
    assert!(shared.all(|line| line.contains("/memfd:")), "{maps}");
    let threads = os::numbers_in(&format!("{}/task", process.display()));
    assert!(threads.iter().all(|thread| read(&format!("task/{thread}/children")).is_empty()));
}

/// Runs `jobs` with a folder for their temporary files, and fails if any file is left there or in `/dev/shm`.
fn leaving_no_files(name: &str, jobs: impl FnOnce(&Path)) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", std::process::id()));
    std::fs::create_dir_all(&folder).unwrap();
    jobs(&folder);
    std::fs::remove_dir(&folder).expect("temporary files are left");
    let mut shared = std::fs::read_dir("/dev/shm").into_iter().flatten().flatten();
    assert!(shared.all(|file| !file.file_name().to_string_lossy().contains("oxcl")));
}

fn rounds(folder: &Path) {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, rounds) = (number("CHAOS_FIRST", 0), number("CHAOS_ROUNDS", 32));
    let (seeds, failed) = (AtomicU64::new(first), AtomicU64::new(0));
    let work = || {
        while let Some(seed) = Some(seeds.fetch_add(1, Relaxed)).filter(|&seed| seed < first + rounds) {
            let round = Round::new(seed);
            if std::panic::catch_unwind(|| round.run(folder)).is_err() {
                eprintln!("that was {round:?}");
                failed.fetch_add(1, Relaxed);
            }
        }
    };
    std::thread::scope(|scope| (0..AT_ONCE).for_each(|_| _ = scope.spawn(work)));
    assert_eq!(failed.into_inner(), 0, "of {rounds} rounds");
}

fn kill_all_at_random_moments(folder: &Path) {
    let mut random = Rng::with_seed(1);
    for round in 0..50 {
        let job = job("endless", 4, ["shm", "tcp"][round % 2], None);
        let mut running = job.env("TMPDIR", folder.display()).spawn();
        std::thread::sleep(Duration::from_micros(random.u64(..60_000)));
        (0..4).for_each(|rank| running.signal(rank, Signal::STOP));
        (0..4).for_each(|rank| holds_nothing_lasting(&running, rank));
        (0..4).for_each(|rank| running.signal(rank, Signal::KILL));
        running.wait();
    }
}

pub fn register(suite: &mut Suite) {
    suite.scenario("chaos", |seed| Round::new(seed.parse().unwrap()).play());
    suite.test("chaos", || leaving_no_files("chaos", rounds));
    suite.scenario("endless", |_| {
        let comm = Communicator::from_env().unwrap();
        until_it_fails(|| sum(&comm, 100_000)).unwrap();
    });
    suite.test("killed_jobs_leave_nothing", || leaving_no_files("killed", kill_all_at_random_moments));
}
