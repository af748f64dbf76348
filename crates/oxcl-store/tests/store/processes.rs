//! What takes real processes: kills, limits, forks, signals and other hosts' views of the network.
//!
//! The tests marked `ignore` are the parts that the children play.

#![allow(unsafe_code)]

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, TcpListener};
use std::process::{Child, Command, Stdio};

use oxcl_store::{Launch, Store, UniqueId, join};

use crate::*;

struct Process(Child);

impl Process {
    fn start(wrapper: &[&str], part: &str, variables: &[(&str, &str)]) -> Self {
        let mut command = Command::new("env");
        command.args(wrapper).arg(std::env::current_exe().unwrap());
        command.args(["--ignored", "--exact", "--nocapture", &format!("processes::{part}")]);
        Self(
            command.env("PART", part).envs(variables.iter().copied()).stdout(Stdio::piped()).spawn().unwrap(),
        )
    }

    fn rank(rank: usize, size: usize, address: &str, card: &str, external: bool) -> Self {
        let (host, port) = address.rsplit_once(':').unwrap();
        let (rank, size) = (rank.to_string(), size.to_string());
        let agent = ("TORCHELASTIC_USE_AGENT_STORE", if external { "True" } else { "False" });
        let place = [("RANK", &*rank), ("WORLD_SIZE", &size), ("MASTER_ADDR", host), ("MASTER_PORT", port)];
        Self::start(&[], "rank", &[&place[..], &[agent, ("CARD", card)]].concat())
    }

    fn report(mut self) -> String {
        let mut lines = BufReader::new(self.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        lines.find_map(|line| Some(line.split_once("report: ")?.1.to_owned())).expect("the child failed")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

/// Plays a part if this is a child, reports, and exits with no destructor run.
fn play(part: impl FnOnce() -> String) {
    if std::env::var_os("PART").is_some() {
        println!("report: {}", part());
        std::process::exit(0);
    }
}

#[test]
#[ignore = "a child's part"]
fn rank() {
    play(|| {
        let (launch, card) = (Launch::from_env().unwrap(), std::env::var("CARD").unwrap());
        let meeting = Box::leak(Box::new(launch.open_store(None, LONG).unwrap()));
        let mut request =
            JoinRequest { card: Ok(card.clone().into()), ..request(launch.rank, launch.world_size) };
        if card == "hasty" {
            request.timeout = Duration::from_millis(300);
        }
        loop {
            match join(&*meeting.store, &request) {
                Ok(_) if card == "doomed" => {}
                Ok(roster) => return String::from_utf8(roster.cards.join(&b' ')).unwrap(),
                Err(error) => return error.to_string(),
            }
        }
    });
}

/// Ranks that form groups without end are killed at a random moment, and others take their place.
pub fn restarts(address: &str) {
    let (store, mut rng) = (connect(address), fastrand::Rng::with_seed(7));
    let tickets = || store.add("oxcl/join/tickets", 0).unwrap();
    for round in 0..20 {
        let fatal = tickets() + rng.i64(1..30);
        let doomed: Vec<_> = (0..3).map(|rank| Process::rank(rank, 3, address, "doomed", true)).collect();
        while tickets() < fatal {}
        drop(doomed);
        // The server may still have the last requests of the dead to read.
        connect(address).ping().unwrap();
        let card = format!("round{round}");
        let fresh: Vec<_> = (0..3).rev().map(|rank| Process::rank(rank, 3, address, &card, true)).collect();
        fresh.into_iter().for_each(|rank| assert_eq!(rank.report(), [&*card; 3].join(" ")));
    }
}

#[test]
fn a_store_outlives_kills_at_any_moment() {
    let (_server, address) = serve(ServerOptions::default());
    restarts(&address);
}

#[test]
fn rank_0_may_exit_at_once() {
    let address = free_address();
    for _ in 0..10 {
        let ranks: Vec<_> = (0..4).rev().map(|rank| Process::rank(rank, 4, &address, "a", false)).collect();
        ranks.into_iter().for_each(|rank| assert_eq!(rank.report(), "a a a a"));
    }
}

#[test]
fn the_death_of_rank_0_is_named() {
    let address = free_address();
    let leader = Process::rank(0, 3, &address, "a", false);
    let (member, store) = (Process::rank(1, 3, &address, "a", false), connect(&address));
    store.wait(&["oxcl/join/3/note"], LONG).unwrap();
    drop(leader);
    assert!(member.report().contains("rank 0 or the store went away"));
}

#[test]
fn a_late_duplicate_never_joins_silently() {
    let (_server, address) = serve(ServerOptions::default());
    let store = connect(&address);
    in_threads(2, |rank| join(&store, &request(rank, 2)).unwrap());
    assert!(Process::rank(1, 2, &address, "hasty", true).report().contains("may be a duplicate"));
    assert!(Process::rank(2, 3, &address, "hasty", true).report().contains("had world size 2"));

    // This one waits for the next group, and gets there before the true rank 1.
    let next = store.add("oxcl/join/tickets", 0).unwrap() + 1;
    let extra = Process::rank(1, 2, &address, "extra", true);
    store.wait(&[&format!("oxcl/join/{next}/note")], LONG).unwrap();
    in_threads(2, |rank| {
        std::thread::sleep(Duration::from_millis(400) * rank as u32);
        assert_blames(&join(&store, &request(rank, 2)), &[1], "duplicate rank 1");
    });
    assert!(extra.report().contains("duplicate rank 1"));
}

#[test]
#[ignore = "a child's part"]
fn starved() {
    play(|| {
        let address = free_address();
        let meeting = Launch::new(0, 2, &address).unwrap().open_store(None, LONG).unwrap();
        let mut hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        assert_says(TcpStore::connect(&address, StoreOptions::default()), "ulimit -n");
        hoard.pop();
        let _queued = std::net::TcpStream::connect(&address).unwrap();
        assert_blames(&join(&*meeting.store, &request(0, 2)), &[0], "ulimit -n");
        drop(hoard);
        connect(&address).add("recovered", 1).unwrap().to_string()
    });
}

#[test]
fn running_out_of_descriptors_is_named_and_survived() {
    let limited = ["sh", "-c", "ulimit -n 64 && exec \"$@\"", "sh"];
    assert_eq!(Process::start(&limited, "starved", &[]).report(), "1");
}

#[test]
#[ignore = "a child's part"]
fn interrupted() {
    extern "C" fn ignore(_: libc::c_int) {}
    play(|| {
        // SAFETY: all zeroes is a valid action, and the handler does nothing. There is no SA_RESTART.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as *const () as usize;
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        }
        std::thread::spawn(|| {
            loop {
                for task in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
                    let thread: i32 = task.file_name().to_str().unwrap().parse().unwrap();
                    // SAFETY: this only signals a thread of our own process.
                    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR1) };
                }
                std::thread::sleep(Duration::from_micros(300));
            }
        });
        let (_server, address) = serve(ServerOptions::default());
        operations::all_operations(&address);
        "passed".into()
    });
}

#[test]
fn signals_disturb_nothing() {
    assert_eq!(Process::start(&[], "interrupted", &[]).report(), "passed");
}

#[test]
#[ignore = "a child's part"]
fn forking() {
    play(|| {
        let address = free_address();
        let meeting = Launch::new(0, 2, &address).unwrap().open_store(None, LONG).unwrap();
        let (server, other_address) = serve(ServerOptions::default());
        // SAFETY: the other threads are idle, so they hold no lock that the children need.
        let fork = || unsafe { libc::fork() };
        let dropper = fork();
        if dropper == 0 {
            let refused = meeting.store.add("n", 1).is_err();
            drop((meeting, server));
            // SAFETY: ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(i32::from(!refused)) };
        }
        let mut status = -1;
        // SAFETY: `dropper` is our child, and `status` is writable.
        unsafe { libc::waitpid(dropper, &mut status, 0) };
        assert_eq!((status, meeting.store.add("n", 1).unwrap()), (0, 1));
        connect(&other_address).ping().unwrap();

        let sleeper = fork();
        if sleeper == 0 {
            std::thread::sleep(LONG);
            // SAFETY: as above.
            unsafe { libc::_exit(0) };
        }
        drop(meeting);
        let again = Launch::new(0, 2, &address).unwrap().open_store(None, LONG);
        // SAFETY: `sleeper` is our child.
        unsafe { (libc::kill(sleeper, libc::SIGKILL), libc::waitpid(sleeper, &mut status, 0)) };
        again.map_or_else(|error| error.to_string(), |_| "passed".into())
    });
}

#[test]
fn a_forked_child_neither_stops_the_server_nor_keeps_its_port() {
    assert_eq!(Process::start(&[], "forking", &[]).report(), "passed");
}

/// Runs in namespaces of its own, where the only interface is loopback and `/etc/hosts` is the file `HOSTS`.
#[test]
#[ignore = "a child's part"]
fn isolated() {
    play(|| {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let start = |rank, address: &str| {
            let meeting = Launch::new(rank, 3, address).unwrap().open_store(None, LONG).unwrap();
            join(&*meeting.store, &request(rank, 3)).unwrap();
            meeting
        };
        let never = Launch::new(1, 2, "master:7000").unwrap().open_store(None, Duration::from_millis(50));
        assert_blames(&never, &[0], "the name \"master\"");

        // The name resolves late, to a dead address first, and rank 0 starts later still.
        let meetings = in_threads(3, |rank| {
            if rank == 0 {
                std::thread::sleep(Duration::from_millis(300));
                let hosts = "192.0.2.99 master\n10.9.0.1 master\n127.0.1.1 own\n";
                std::fs::write(std::env::var("HOSTS").unwrap(), hosts).unwrap();
                std::thread::sleep(Duration::from_millis(300));
            }
            start(rank, "master:7000")
        });
        assert!(meetings.iter().all(|meeting| !meeting.loopback && meeting.local_ip == Some(ip("10.9.0.1"))));

        // Rank 0's own name is 127.0.1.1 to itself, and the others know it by either family.
        let v6 = if TcpListener::bind("[::1]:0").is_ok() { "[::1]:7001" } else { "10.9.0.1:7001" };
        let meetings = in_threads(3, |rank| start(rank, ["own:7001", "10.9.0.1:7001", v6][rank]));
        assert_eq!((meetings[0].loopback, meetings[0].local_ip), (false, None));

        let _on_loopback = in_threads(3, |rank| start(rank, "localhost:7002"));
        assert!(std::net::TcpStream::connect("10.9.0.1:7002").is_err());

        let id = UniqueId::generate_at(&[ip("192.0.2.99"), ip("10.9.0.1")]).unwrap();
        assert_eq!(id.open_store(LONG).unwrap().local_ip, Some(ip("10.9.0.1")));
        UniqueId::generate().unwrap().open_store(LONG).unwrap().store.set("k", b"v").unwrap();
        "passed".into()
    });
}

#[test]
fn names_and_addresses_beyond_loopback() {
    let hosts = format!("{}/hosts-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let resolver = format!("{hosts}-nsswitch");
    std::fs::write(&hosts, "").unwrap();
    std::fs::write(&resolver, "hosts: files\n").unwrap();
    let script = "ip link set lo up && ip address add 10.9.0.1/32 dev lo && mount --bind \"$HOSTS\" /etc/hosts \
                  && mount --bind \"$HOSTS-nsswitch\" /etc/nsswitch.conf && exec \"$@\"";
    let isolate = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", script, "sh"];
    let trial = Command::new("env").args(isolate).arg("true").env("HOSTS", &hosts).output().unwrap();
    if trial.status.success() {
        assert_eq!(Process::start(&isolate, "isolated", &[("HOSTS", &hosts)]).report(), "passed");
    } else {
        skip(&format!("cannot make namespaces: {}", String::from_utf8_lossy(&trial.stderr).trim()));
    }
    _ = (std::fs::remove_file(hosts), std::fs::remove_file(resolver));
}
