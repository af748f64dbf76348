//! How Gloo is found, configured and connected.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oxcl::store::{ServerOptions, Store, StoreOptions, StoreServer, TcpStore};
use oxcl::{Backend, Call, Communicator, Result};
use oxcl_testkit::{Job, Network, Suite};

use crate::{gloo, has_gloo, os, sum};

/// What each way of asking for Gloo says. A job that does not ask is not troubled.
fn refusals(_: &str) {
    let comm = Communicator::from_env().unwrap();
    println!("{}", oxcl::availability(Backend::Gloo).unwrap_err());
    println!("{}", Communicator::builder().backend(Backend::Gloo).build().map(drop).unwrap_err());
    println!("{}", comm.run(Call::barrier().backend(Backend::Gloo)).unwrap_err());
    comm.barrier().unwrap();
}

fn is_refused(variable: &str, value: &str, words: &str) {
    let output = Job::new("refusals", 1).env(variable, value).run().remove(0);
    assert_eq!(output.lines().filter(|line| line.contains(words)).count(), 3, "{output}");
}

fn has_gloo_and_no_infiniband() -> Result<(), String> {
    has_gloo()?;
    let devices = std::fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count);
    if devices == 0 { Ok(()) } else { Err("this host has an InfiniBand device".to_owned()) }
}

/// The local addresses of this process's TCP sockets, as the kernel writes them, by inode.
fn sockets() -> BTreeSet<(String, String)> {
    let link = |descriptor| std::fs::read_link(format!("/proc/self/fd/{descriptor}")).ok();
    let own: Vec<_> = os::numbers_in("/proc/self/fd").into_iter().filter_map(link).collect();
    let tables = ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/self/net/{name}")));
    let tables: String = tables.into_iter().flatten().collect();
    let rows = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let rows = rows.filter(|row| own.contains(&format!("socket:[{}]", row[9]).into()));
    rows.map(|row| (row[9].to_owned(), row[1].split(':').next().unwrap().to_owned())).collect()
}

/// Gloo's sockets all have the address `expected`, and go with the communicator.
fn uses_address(expected: &str) {
    let world = Communicator::from_env().unwrap();
    let (comm, before) = (world.subgroup(&[0, 1]).unwrap(), sockets());
    sum(&comm, 9).unwrap();
    let expected =
        format!("{:08X}", u32::from_ne_bytes(expected.parse::<std::net::Ipv4Addr>().unwrap().octets()));
    let new: Vec<_> = sockets().difference(&before).cloned().collect();
    assert!(!new.is_empty() && new.iter().all(|(_, address)| *address == expected), "{new:?}");
    comm.close().unwrap();
    while new.iter().any(|socket| sockets().contains(socket)) {
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A store that notes which keys are set.
struct Noting(TcpStore, Mutex<Vec<String>>);

impl Store for Noting {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.1.lock().unwrap().push(key.to_owned());
        self.0.set(key, value)
    }
    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.0.get(key, timeout)
    }
    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.0.add(key, delta)
    }
    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.0.compare_set(key, expected, desired)
    }
    fn check(&self, keys: &[&str]) -> Result<bool> {
        self.0.check(keys)
    }
    fn delete(&self, key: &str) -> Result<bool> {
        self.0.delete(key)
    }
}

fn groups_meet_in_the_store() {
    let server = StoreServer::bind("127.0.0.1:0", ServerOptions::default()).unwrap();
    let rank = |rank: usize| {
        let client =
            TcpStore::connect(&format!("127.0.0.1:{}", server.port()), StoreOptions::default()).unwrap();
        let store = Arc::new(Noting(client, Mutex::default()));
        let builder = Communicator::builder().rank(rank, 4).store(store.clone()).loopback_only();
        let world = builder.backend(Backend::Gloo).build().unwrap();
        let half = world.split(Some(rank as u32 % 2), 0).unwrap().unwrap();
        for comm in [&half, &world] {
            store.1.lock().unwrap().clear();
            sum(comm, 9).unwrap();
            let keys = store.1.lock().unwrap().clone();
            assert!(!keys.is_empty() && keys.iter().all(|key| key.contains("gloo/")), "{keys:?}");
            assert!(keys.iter().all(|key| !store.check(&[key]).unwrap()), "keys are left behind");
        }
        [half, world].into_iter().for_each(|comm| comm.close().unwrap());
    };
    std::thread::scope(|scope| (0..4).for_each(|at| _ = scope.spawn(move || rank(at))));
}

/// The library of PyTorch's that has its own Gloo built in.
fn torch_library() -> Result<String, String> {
    let script = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])";
    let output =
        Command::new("python3").args(["-c", script]).output().ok().filter(|output| output.status.success());
    let folder = String::from_utf8(output.ok_or("python3 has no torch")?.stdout).unwrap();
    Ok(format!("{}/lib/libtorch_cpu.so", folder.trim()))
}

pub fn register(suite: &mut Suite) {
    suite.scenario("refusals", refusals);
    suite.test("setup::what_cannot_work_is_refused_with_the_reason", || {
        is_refused("GLOO_DEVICE_TRANSPORT", "rocm", "does not support AMD GPUs");
        is_refused("GLOO_DEVICE_TRANSPORT", "UV", "expected tcp or ib");
        is_refused(
            "OXCL_GLOO_SHIM",
            "/no/such/shim.so",
            "cannot use /no/such/shim.so, which OXCL_GLOO_SHIM names",
        );
        is_refused("OXCL_GLOO_SHIM", "libm.so.6", "it is not oxcl's shim");
    });
    suite.test_if("setup::ib_needs_a_device", has_gloo_and_no_infiniband, || {
        is_refused("GLOO_DEVICE_TRANSPORT", "ib", "; use tcp");
        is_refused("GLOO_DEVICE_TRANSPORT", "IBVERBS", "; use tcp");
    });
    suite.test_if("setup::groups_meet_in_the_store", has_gloo, groups_meet_in_the_store);

    suite.scenario("address", uses_address);
    suite.test_if("setup::a_loopback_job_stays_on_loopback", has_gloo, || {
        gloo("address", 2).argument("127.0.0.1").env("GLOO_DEVICE_TRANSPORT", "TCP").run();
    });
    let has_namespaces = || has_gloo().and_then(|()| Network::possible());
    suite.test_if("setup::the_named_interface_is_used", has_namespaces, || {
        let network = Network::new(2).connect("one", |host| format!("10.1.0.{}/24", host + 1));
        let network = network.connect("two", |host| format!("10.2.0.{}/24", host + 1));
        for variable in ["GLOO_IFACE", "GLOO_SOCKET_IFNAME"] {
            let job =
                network.job("sum", &[0, 1], "10.1.0.1").env("OXCL_BACKEND", "gloo").env(variable, "two");
            let before = network.received(1, "two");
            job.run();
            assert!(network.received(1, "two") - before > 1 << 20);
        }
    });

    suite.scenario("sum", |_| {
        let comm = Communicator::from_env().unwrap();
        sum(&comm, 1 << 18).and_then(|()| comm.close()).unwrap();
    });
    suite.test_if(
        "setup::beside_the_gloo_in_pytorch",
        || has_gloo().and_then(|()| torch_library().map(drop)),
        || drop(gloo("sum", 2).env("LD_PRELOAD", torch_library().unwrap()).run()),
    );
}
