//! A job and its fault, drawn from a seed, and what its ranks do.

use std::path::Path;
use std::time::{Duration, Instant};

use oxcl::{Call, Communicator, ReduceOp, Result};
use oxcl_analyze::Kind;

pub const KINDS: [(&str, Kind); 10] = [
    ("healthy", Kind::Healthy),
    ("dead", Kind::Dead),
    ("never_joined", Kind::NeverJoined),
    ("stuck", Kind::Stuck),
    ("mismatch", Kind::Mismatch),
    ("deadlock", Kind::Deadlock),
    ("straggler", Kind::Straggler),
    ("slow_link", Kind::SlowLink),
    ("frozen", Kind::Frozen),
    ("left", Kind::Left),
];
/// For the wait that is meant to run out. Only an idle rank is ever this slow.
pub const SHORT: Duration = Duration::from_millis(1500);
const STEPS: u64 = 16;
/// The least that a straggler adds to each step.
pub const DELAY: Duration = Duration::from_millis(60);

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub seed: u64,
    pub kind: Kind,
    pub ranks: usize,
    pub victim: usize,
    /// The step of the fault.
    pub step: u64,
    /// Whether the job is asked while it runs. Otherwise it ends, by a timeout if need be, and leaves dumps.
    pub live: bool,
    /// Chooses among the forms of the fault.
    pub form: usize,
}

impl Plan {
    pub fn of(seed: u64) -> Self {
        let (mut random, round) = (fastrand::Rng::with_seed(seed), seed as usize / KINDS.len());
        let (kind, ranks) = (KINDS[seed as usize % KINDS.len()].1, random.usize(3..=8));
        let (victim, step) = (random.usize(..ranks), random.u64(1..STEPS));
        Self { seed, kind, ranks, victim, step, live: round % 2 == 1, form: round / 2 + round % 2 }
    }

    /// The rank after the victim.
    pub fn next(&self) -> usize {
        (self.victim + 1) % self.ranks
    }

    /// Whether each rank has a host of its own, on a network whose speed is limited somewhere or everywhere.
    pub fn is_networked(&self) -> bool {
        self.kind == Kind::SlowLink || self.kind == Kind::Healthy && self.form % 3 == 2
    }

    /// Whether the deadlock is a circle of three ranks in pairs. Otherwise one rank swaps two calls.
    pub fn is_circle(&self) -> bool {
        self.kind == Kind::Deadlock && self.form % 2 == 1
    }
}

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

fn signal_self(name: &str) {
    let script = format!("kill -{name} {}", std::process::id());
    std::process::Command::new("sh").args(["-c", &script]).status().unwrap();
}

struct Rank {
    plan: Plan,
    world: Communicator,
    /// All ranks again.
    second: Communicator,
    /// The even or the odd ranks.
    half: Communicator,
}

impl Rank {
    /// For a call that is meant to time out, unless the job is to be seen hanging.
    fn timeout(&self) -> Duration {
        if self.plan.live { 100 * SHORT } else { SHORT }
    }

    fn doomed(&self, comm: &Communicator) -> Result<()> {
        comm.run(Call::all_reduce(&mut [1.0f32; 64][..], ReduceOp::Sum).timeout(self.timeout())).map(drop)
    }

    /// `usual` is the mean time of the steps so far.
    fn step(&self, step: u64, usual: Duration, jitter: &mut fastrand::Rng) -> Result<()> {
        let Self { plan, world, half, .. } = self;
        let (rank, ranks) = (world.rank(), plan.ranks);
        oxcl::training::set_step(step);
        std::thread::sleep(Duration::from_micros(jitter.u64(..3000)));
        match plan.kind {
            // On a busy machine steps take long, and a fixed delay would be too small a share to matter.
            Kind::Straggler if rank == plan.victim => {
                let began = Instant::now();
                std::thread::sleep(DELAY.max(usual / 3));
                println!("delayed {}", began.elapsed().as_secs_f64());
            }
            // One long pause, as for a checkpoint, makes no straggler.
            Kind::Healthy if (rank, step) == (plan.victim, plan.step) => std::thread::sleep(5 * DELAY),
            _ => {}
        }
        // The ranks of a straggler's half come late to the next call too, through no fault of theirs.
        half.all_reduce(&mut [1i64; 32][..], ReduceOp::Max)?;
        let bytes = if plan.is_networked() { ranks << 17 } else { 256 << (2 * (step % 6)) };
        world.all_reduce(&mut vec![1.0f32; bytes / 4][..], ReduceOp::Sum)?;
        let sent = world.start(Call::send(vec![step], (rank + 1) % ranks, 0));
        world.run(Call::recv(&mut [0u64][..], (rank + ranks - 1) % ranks, 0))?;
        sent.wait().1?;
        world.broadcast(&mut [0u8; 100][..], step as usize % ranks)
    }

    fn fault(&self) -> Result<()> {
        let Self { plan, world, second, half } = self;
        let rank = world.rank();
        world.barrier()?;
        println!("planted");
        if plan.is_circle() {
            let circle = [0, 1, 2].map(|by| (plan.victim + by) % plan.ranks);
            let Some(at) = circle.iter().position(|&member| member == rank) else { return world.barrier() };
            let pair = |with: usize| world.subgroup(&[rank.min(with), rank.max(with)]);
            let (ahead, _behind) = (pair(circle[(at + 1) % 3])?, pair(circle[(at + 2) % 3])?);
            return self.doomed(&ahead);
        }
        match (plan.kind, rank == plan.victim) {
            (Kind::Dead, true) => signal_self("KILL"),
            (Kind::Frozen, true) => signal_self("STOP"),
            (Kind::Stuck, true) => hang(),
            (Kind::Left, true) => return Ok(()),
            (Kind::Deadlock, true) => return self.doomed(second).and(self.doomed(world)),
            (Kind::Mismatch, true) => {
                return match plan.form % 4 {
                    0 => world.all_reduce(&mut [1.0f32; 65][..], ReduceOp::Sum),
                    1 => world.barrier(),
                    2 => world.all_reduce(&mut [1i32; 64][..], ReduceOp::Sum),
                    _ => world.all_reduce(&mut [1.0f32; 64][..], ReduceOp::Max),
                };
            }
            // Most ranks then wait for the victim only through others.
            (Kind::Stuck | Kind::Dead, false) if plan.form % 2 == 1 => {
                half.run(Call::barrier().timeout(2 * self.timeout()))?;
                return self.doomed(world);
            }
            (Kind::Deadlock, false) => return self.doomed(world).and(self.doomed(second)),
            (_, false) => return self.doomed(world),
            (kind, true) => unreachable!("{kind:?} is no sudden fault"),
        }
        hang()
    }

    fn train(&self) -> Result<()> {
        let plan = self.plan;
        let mut jitter = fastrand::Rng::with_seed(plan.seed << 8 | self.world.rank() as u64);
        let is_sudden = !matches!(plan.kind, Kind::Healthy | Kind::Straggler | Kind::SlowLink);
        let began = Instant::now();
        for step in 0..STEPS {
            if is_sudden && step == plan.step {
                return self.fault();
            }
            self.step(step, began.elapsed() / step.max(1) as u32, &mut jitter)?;
        }
        self.world.barrier()
    }
}

/// One rank's whole life. `folder` is the test's.
pub fn play(plan: Plan, folder: &Path) {
    // Start-up has a short timeout in one case, so all processes must be up before it begins.
    println!("ready");
    while !folder.join("go").exists() {
        std::thread::sleep(Duration::from_millis(5));
    }
    let rank: usize = std::env::var("RANK").unwrap().parse().unwrap();
    if plan.kind == Kind::NeverJoined {
        println!("planted");
        if rank == plan.victim {
            hang();
        }
    }
    let outcome = Communicator::from_env().and_then(|world| {
        let (second, half) =
            (world.split(Some(0), 0)?.unwrap(), world.split(Some(rank as u32 % 2), 0)?.unwrap());
        second.set_name("metrics")?;
        let rank = Rank { plan, world, second, half };
        let outcome = rank.train();
        if plan.live && (plan.kind, rank.world.rank()) != (Kind::Left, plan.victim) {
            println!("ended: {outcome:?}");
            hang();
        }
        outcome
    });
    println!("ended: {outcome:?}");
}
