//! Real jobs with a fault planted, and the verdicts on them.
//!
//! `ANALYSIS_RUNS` is how many seeds run, from `ANALYSIS_FIRST` on. The default gives each kind of fault once from
//! dumps and once from a running job. `ANALYSIS_KEEP` names a folder that keeps the dumps.

mod plan;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use oxcl::Backend;
use oxcl_analyze::{Input, Kind, Options, Verdict};
use oxcl_testkit::{Job, Network, Running, Suite};

use self::plan::{DELAY, KINDS, Plan, SHORT};

/// A run's own folder, which goes with it.
struct Folder(PathBuf);

impl Folder {
    fn new(seed: u64) -> Self {
        let parent = std::env::var_os("ANALYSIS_KEEP").map_or_else(std::env::temp_dir, PathBuf::from);
        let path = parent.join(format!("oxcl-analysis-{}-{seed}", std::process::id()));
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if std::env::var_os("ANALYSIS_KEEP").is_none() {
            _ = std::fs::remove_dir_all(&self.0);
        }
    }
}

/// Limits all that leaves the victim's host, or only what goes to the next rank, or in a healthy job, all hosts alike.
fn network(plan: Plan) -> Network {
    let address = |host: usize| format!("10.77.0.{}", host + 1);
    let network = Network::new(plan.ranks).connect("eth0", |host| format!("{}/24", address(host)));
    let limit = |megabits: usize| {
        format!("tc qdisc add dev eth0 root tbf rate {megabits}mbit burst 16k latency 500ms")
    };
    if plan.kind == Kind::Healthy {
        (0..plan.ranks).for_each(|host| _ = network.shell(host, &limit(32 * plan.ranks)));
    } else if plan.form.is_multiple_of(2) {
        network.shell(plan.victim, &limit(16 * (plan.ranks - 1)));
    } else {
        let script = format!(
            "tc qdisc add dev eth0 root handle 1: htb; tc class add dev eth0 parent 1: classid 1:1 htb rate 16mbit; \
             tc filter add dev eth0 parent 1: protocol ip u32 match ip dst {} flowid 1:1",
            address(plan.next())
        );
        // Whole bursts would pass the limit as one packet.
        network.shell(plan.victim, &format!("ip link set eth0 gso_max_segs 1; {script}"));
    }
    network
}

/// Whether this system can make networks, and slow them down.
fn can_limit() -> Result<(), String> {
    Network::possible()?;
    let trial = "if tc qdisc add dev lo root tbf rate 1mbit burst 16k latency 1s && tc qdisc replace dev lo root handle 1: htb \
        && tc filter add dev lo parent 1: protocol ip u32 match ip dst 127.0.0.1 flowid 1:1; then echo yes; fi";
    let can = Network::new(1).shell(0, trial).contains("yes");
    can.then_some(()).ok_or("tc cannot limit a link with tbf, htb and u32 here".to_owned())
}

/// An address of loopback that no other test uses, so that neither do its ports.
fn own_address(seed: u64) -> SocketAddr {
    let pid = std::process::id();
    (Ipv4Addr::new(127, 1 + (pid >> 8) as u8 % 250, pid as u8, 1 + (seed % 250) as u8), 21700).into()
}

fn host_of(plan: Plan, rank: usize) -> String {
    format!("host{}", if plan.is_networked() { rank } else { rank % (1 + plan.seed as usize % 3) })
}

fn start(plan: Plan, backend: Backend, folder: &Path, network: Option<&Network>) -> Running {
    let job = match network {
        Some(network) => network.job("train", &Vec::from_iter(0..plan.ranks), "10.77.0.1"),
        None => Job::new("train", plan.ranks),
    };
    let mut job =
        job.argument(plan.seed).env("TEST_FOLDER", folder.display()).deadline(Duration::from_secs(120));
    job = job.env("OXCL_BACKEND", backend).env_by_rank("OXCL_HOST_ID", |rank| host_of(plan, rank));
    job = match plan.live && network.is_none() {
        true => job.env("OXCL_SERVE", own_address(plan.seed)),
        false => job.env("OXCL_TRACE_DIR", folder.display()),
    };
    if plan.kind == Kind::NeverJoined && !plan.live {
        job = job.env("OXCL_TIMEOUT", 2.0 * SHORT.as_secs_f64());
    }
    let mut running = job.spawn();
    (0..plan.ranks).for_each(|rank| running.expect(rank, "ready"));
    std::fs::write(folder.join("go"), "").unwrap();
    running
}

/// The verdict and its text, unless there is nothing to judge yet.
fn judge(plan: Plan, folder: &Path, stuck_after: Duration) -> oxcl::Result<(Verdict, String)> {
    let mut input = Input::default();
    if plan.live && !plan.is_networked() {
        input.ask(&[own_address(plan.seed)], None)?;
    } else {
        while plan.live && !Input::refresh(folder).unwrap() {}
        input.read(folder)?;
    }
    let (report, mut text) =
        (oxcl_analyze::analyze(&input, &Options { stuck_after, job: None })?, Vec::new());
    report.write_text(&mut text, false).unwrap();
    Ok((report.verdict, String::from_utf8(text).unwrap()))
}

fn run(plan: Plan, backend: Backend) {
    let (folder, network) = (Folder::new(plan.seed), plan.is_networked().then(|| network(plan)));
    let mut running = start(plan, backend, &folder.0, network.as_ref());
    let vanishes = matches!(plan.kind, Kind::Dead | Kind::NeverJoined | Kind::Stuck | Kind::Frozen);
    let hangs = plan.live && (vanishes || plan.kind == Kind::Deadlock);
    let (verdict, text) = if hangs {
        // A rank may hear of the fault before it has left the barrier in front of it.
        for rank in 0..plan.ranks {
            running.until("the fault", |running| {
                ["planted", "ended"].iter().any(|word| running.output(rank).contains(word))
            });
        }
        // Until the hang has lasted long enough, the job must pass for healthy. The first other verdict counts.
        let mut judged = None;
        running.until("a verdict", |_| {
            std::thread::sleep(SHORT / 4);
            judged = judge(plan, &folder.0, SHORT).ok().filter(|(verdict, _)| verdict.kind != Kind::Healthy);
            judged.is_some()
        });
        judged.unwrap()
    } else {
        for rank in (0..plan.ranks).filter(|&rank| !vanishes || rank != plan.victim) {
            // A healthy job is also looked at in full swing.
            running.until("the ranks to end", |running| {
                if let (true, Kind::Healthy) = (plan.live, plan.kind)
                    && let Ok((verdict, text)) = judge(plan, &folder.0, Options::default().stuck_after)
                {
                    assert_eq!((verdict.kind, verdict.ranks), (Kind::Healthy, vec![]), "{plan:?}\n{text}");
                    std::thread::sleep(DELAY);
                }
                running.status(rank).is_some() || plan.live && running.output(rank).contains("ended")
            });
        }
        judge(plan, &folder.0, Options::default().stuck_after).unwrap()
    };
    let mut expected = match plan.kind {
        Kind::Healthy => vec![],
        Kind::SlowLink if plan.form % 2 == 1 => vec![plan.victim, plan.next()],
        _ if plan.is_circle() => vec![plan.victim, plan.next(), (plan.victim + 2) % plan.ranks],
        _ => vec![plan.victim],
    };
    expected.sort_unstable();
    let context = format!("{plan:?}\n{text}\n{}", running.report());
    assert_eq!((verdict.kind, &verdict.ranks), (plan.kind, &expected), "{context}");
    match plan.kind {
        Kind::Healthy => {
            assert!((0..plan.ranks).all(|rank| running.output(rank).contains("ended: Ok")), "{context}")
        }
        // Nobody has heard from it where it is.
        Kind::NeverJoined => {}
        _ => assert!(verdict.hosts.contains(&host_of(plan, plan.victim)), "{context}"),
    }
    if plan.kind == Kind::Deadlock {
        let onward = verdict.cycle.iter().cycle().skip(1);
        assert_eq!(verdict.cycle.len(), if plan.is_circle() { 3 } else { 2 }, "{context}");
        assert!(verdict.cycle.iter().zip(onward).all(|(wait, next)| wait.awaited == next.ranks), "{context}");
    }
    if plan.kind == Kind::Straggler {
        let output = running.output(plan.victim);
        let planted: f64 =
            output.lines().filter_map(|line| line.strip_prefix("delayed ")?.parse::<f64>().ok()).sum();
        assert!((planted / 2.0..planted * 1.5).contains(&verdict.cost_seconds.unwrap()), "{context}");
    }
}

fn main() {
    let mut suite = Suite::default();
    suite.scenario("train", |seed| {
        plan::play(Plan::of(seed.parse().unwrap()), std::env::var("TEST_FOLDER").unwrap().as_ref())
    });
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = number("ANALYSIS_FIRST", 0);
    for seed in first..first + number("ANALYSIS_RUNS", 2 * KINDS.len() as u64) {
        let plan = Plan::of(seed);
        let name = format!(
            "{}::{}::seed_{seed}",
            KINDS[seed as usize % KINDS.len()].0,
            if plan.live { "running" } else { "ended" }
        );
        suite.test_if(
            name,
            move || if plan.is_networked() { can_limit() } else { Ok(()) },
            move || run(plan, Backend::Native),
        );
    }
    let has_gloo = || oxcl::availability(Backend::Gloo).map(drop).map_err(|error| error.to_string());
    // A mismatch, a straggler and a stuck rank. The seeds lie past the others, so that they share no folder.
    for seed in [10_004, 10_006, 10_013] {
        let plan = Plan::of(seed);
        let name = format!("on_gloo::{}::seed_{seed}", KINDS[seed as usize % KINDS.len()].0);
        suite.test_if(name, has_gloo, move || run(plan, Backend::Gloo));
    }
    suite.run()
}
