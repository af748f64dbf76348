//! Jobs on several hosts: which addresses they find, and which they use.

use oxcl::store::{ServerOptions, StoreServer};
use oxcl::{Algorithm, CallKind, DataType, OpKind, UniqueId};
use oxcl_testkit::{Case, Host, Network};

use crate::*;

const MASTER: &str = "10.77.0.1";
const UNEVEN_HOSTS: [usize; 6] = [0, 1, 0, 2, 0, 1];

pub fn register(suite: &mut Suite) {
    suite.scenario("by_id", by_id);
    suite.scenario("long_calls", long_calls);
    suite.scenario("store", |address| {
        let _server = StoreServer::bind(address, ServerOptions::default()).unwrap();
        stay();
    });
    tests!(suite, if has_ipv6; dual_stack_hosts_prefer_different_families, ipv6_only, ipv6_loopback);
    tests!(suite, if Network::possible;
        own_names_resolve_to_loopback,
        a_decoy_interface_is_passed_over,
        a_late_master_is_waited_for,
        a_master_that_never_comes_is_described,
        interface_variables_override_the_choice,
        a_wrong_interface_is_named,
        an_id_obeys_the_interface_variables,
        a_job_on_one_host_listens_on_loopback_only,
        a_rank_0_on_the_wrong_host_is_told,
        long_two_level_calls_need_no_room_in_sockets,
    );
}

fn has_ipv6() -> Result<(), String> {
    TcpListener::bind("[::1]:0").map_err(|error| format!("no IPv6: {error}"))?;
    Network::possible()
}

fn ipv4(hosts: usize) -> Network {
    Network::new(hosts).connect("eth0", |host| format!("10.77.0.{}/24", host + 1))
}

fn dual_stack_hosts_prefer_different_families() {
    let network = Network::new(3).connect("eth0", |host| format!("10.77.0.{0}/24 fd77::{0}/64", host + 1));
    network.shell(0, "printf '10.77.0.1 master\\nfd77::1 master\\n' >/etc/hosts");
    network.shell(1, "echo fd77::1 master >/etc/hosts");
    network.shell(2, "echo 10.77.0.1 master >/etc/hosts");
    network.job("sum", &[0, 1, 2, 1, 0], "master").run();
}

fn ipv6_only() {
    let network = Network::new(2).connect("eth0", |host| format!("fd77::{}/64", host + 1));
    (0..2).for_each(|host| drop(network.shell(host, "ip address del 127.0.0.1/8 dev lo")));
    for master in ["fd77::1", "[fd77::1]"] {
        network.job("sum", &[0, 1, 0, 1], master).run();
    }
}

fn ipv6_loopback() {
    let network = Network::new(1);
    for script in [":", "ip address del 127.0.0.1/8 dev lo"] {
        network.shell(0, script);
        for master in ["::1", "[::1]", "localhost"] {
            network.job("sum", &[0; 3], master).env("OXCL_TRANSPORT", "tcp").run();
        }
    }
}

fn own_names_resolve_to_loopback() {
    let network = ipv4(2);
    network.shell(0, "printf '127.0.1.1 host0\\n10.77.0.2 host1\\n' >/etc/hosts");
    network.shell(1, "printf '127.0.1.1 host1\\n10.77.0.1 host0\\n' >/etc/hosts");
    network.job("sum", &[0, 0, 1, 1], "host0").run();
}

/// Besides the bridge that both hosts have, each lists first an interface that leads nowhere.
fn a_decoy_interface_is_passed_over() {
    let network = Network::new(2);
    for host in 0..2 {
        for (name, address) in [("docker0", "172.17.0.1/16"), ("aaa0", &*format!("10.78.0.{}/24", host + 1))]
        {
            let add = format!("ip link add {name} up type veth peer name {name}-end");
            network.shell(
                host,
                &format!("{add}; ip link set {name}-end up; ip address add {address} dev {name}"),
            );
        }
    }
    let network = network.connect("eth0", |host| format!("10.77.0.{}/24", host + 1));
    // The route to the store tells the ranks of host 0 nothing, since it is loopback.
    network.shell(0, "echo 127.0.1.1 host0 >/etc/hosts");
    network.shell(1, "echo 10.77.0.1 host0 >/etc/hosts");
    network.job("sum", &[0, 1, 0, 1], "host0").run();
    run_by_id(&network, "");
}

fn a_late_master_is_waited_for() {
    let network = ipv4(2);
    let delay = |rank| after(if rank == 0 { "sleep 6" } else { ":" });
    let job = network.job("sum", &[0, 1, 1], "master");
    let job = job.wrapper(|rank| [network.enter(rank.min(1)), delay(rank)].concat());
    std::thread::scope(|scope| {
        scope.spawn(|| job.run());
        (0..2).for_each(|host| drop(network.shell(host, "sleep 1.5; echo 10.77.0.1 master >/etc/hosts")));
    });
}

fn a_master_that_never_comes_is_described() {
    let network = ipv4(2);
    let alone = || {
        let job = network.job("sum", &[1], "master").env("RANK", 1).env("WORLD_SIZE", 2);
        job.env("OXCL_TIMEOUT", 0.3).spawn().wait()
    };
    assert_refused(&alone(), &["blames [0]", "master:29500", "the name \"master\": "]);
    network.shell(1, "echo 10.77.0.1 master >/etc/hosts");
    assert_refused(&alone(), &["blames [0]", "10.77.0.1:29500: "]);
}

/// The store is on `eth10`, whose name starts like that of the other network.
fn two_networks() -> Network {
    let network = Network::new(2).connect("eth10", |host| format!("10.77.0.{}/24", host + 1));
    network.connect("eth1", |host| format!("10.78.0.{}/24", host + 1))
}

fn interface_variables_override_the_choice() {
    let network = two_networks();
    for (variable, value, wanted) in [
        ("NCCL_SOCKET_IFNAME", "", "eth10"),
        ("NCCL_SOCKET_IFNAME", "=eth1", "eth1"),
        ("NCCL_SOCKET_IFNAME", "^eth10,lo", "eth1"),
        ("GLOO_SOCKET_IFNAME", "eth1", "eth1"),
        ("OXCL_SOCKET_IFNAME", "ib0,eth1", "eth1"),
    ] {
        let before = network.received(1, wanted);
        network.job("sum", &[0, 1], MASTER).argument("count=1000000").env(variable, value).run();
        assert!(network.received(1, wanted) - before >= 4_000_000, "{variable}={value} did not use {wanted}");
    }
}

fn a_wrong_interface_is_named() {
    let network = ipv4(2);
    let with = |odd| {
        let job = network.job("sum", &[0, 0, 1], MASTER).deadline(BEFORE_TIMEOUT);
        job.env_by_rank("GLOO_SOCKET_IFNAME", |rank| if rank == 2 { odd } else { "" }).spawn().wait()
    };
    let ranks = with("ib0");
    assert_refused(&ranks, &["GLOO_SOCKET_IFNAME", "this host has eth0, lo"]);
    assert_refused(&ranks[..2], &["blames [2]"]);
    assert_refused(&with("lo"), &["blames [2]", "only loopback leads to rank 2"]);
}

/// Rank 0 of 2 prints an id; rank 1 is given it.
fn by_id(given: &str) {
    or_exit(|| {
        let bytes: Vec<u8> = given.split(", ").filter_map(|byte| byte.parse().ok()).collect();
        let id = if bytes.is_empty() { UniqueId::generate()? } else { UniqueId::from_bytes(&bytes)? };
        println!("<{}> {id:?} made", id.to_bytes().map(|byte| byte.to_string()).join(", "));
        let comm = Communicator::builder().rank(usize::from(!bytes.is_empty()), 2).unique_id(id).build()?;
        check_sums(&comm, 1000, 0).and_then(|()| comm.close())
    });
}

/// Returns what rank 0 printed.
fn run_by_id(network: &Network, interfaces: &str) -> String {
    let job = |host| network.job("by_id", &[host], "").env("NCCL_SOCKET_IFNAME", interfaces);
    let mut first = job(0).spawn();
    first.expect(0, "made");
    job(1).argument(first.output(0).split(['<', '>']).nth(1).unwrap()).run();
    first.expect(0, "is right");
    first.output(0)
}

fn an_id_obeys_the_interface_variables() {
    let output = run_by_id(&two_networks(), "=eth1");
    assert!(output.contains("addresses: [10.78.0.1]"), "{output}");
}

fn a_job_on_one_host_listens_on_loopback_only() {
    let network = ipv4(1);
    let sockets = |job: Job| {
        let mut running = job.argument("stay").spawn();
        (0..2).for_each(|rank| running.expect(rank, "is right"));
        (0..2).flat_map(|rank| listening(&network.enter(0), running.pid(rank))).collect::<Vec<_>>()
    };
    let open = |address: &&String| !address.starts_with("127.") && !address.starts_with("[::1]");
    for (master, interfaces) in [("127.0.0.1", ""), ("localhost", ""), ("127.0.0.1", "eth0")] {
        let all = sockets(network.job("sum", &[0, 0], master).env("NCCL_SOCKET_IFNAME", interfaces));
        assert!(all.len() >= 3 && all.iter().filter(open).count() == 0, "{all:?}");
    }
    assert_eq!(sockets(network.job("sum", &[0, 0], MASTER)).iter().filter(open).count(), 3);

    // As under torchrun, which gives the host's own name even to a job that is all there.
    let _agent = network.job("store", &[0], MASTER).argument("10.77.0.1:29500").spawn();
    let job = network.job("sum", &[0, 0], MASTER).env("TORCHELASTIC_USE_AGENT_STORE", "True");
    let all = sockets(job.env("LOCAL_WORLD_SIZE", 2));
    assert!(all.len() == 2 && all.iter().filter(open).count() == 0, "{all:?}");
}

fn a_rank_0_on_the_wrong_host_is_told() {
    let network = ipv4(2);
    let ranks = network.job("sum", &[0, 1], MASTER).env("RANK", 0).env("OXCL_TIMEOUT", 1).spawn().wait();
    assert_refused(&ranks, &["rank 1 is missing"]);
    assert_refused(&ranks[1..], &["10.77.0.1 is not an address of this host", "duplicate rank 0"]);
    assert!(!ranks[0].output.contains("duplicate"));
}

/// Each has more tiles than are ever in flight, and uneven parts give the ranks different numbers of them.
fn long_calls(_: &str) {
    use CallKind::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
    let comm = Communicator::from_env().unwrap();
    for kind in [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter] {
        let has_parts = matches!(kind, AllGather | ReduceScatter);
        for (dtype, odd) in [(DataType::F32, false), (DataType::BF16, true)] {
            let case = Case::new(kind, dtype, OpKind::Sum, if has_parts { 400_003 } else { 2_000_003 });
            let (uneven, in_place) = (has_parts && odd, case.in_place || odd);
            let case = Case { algorithm: Some(Algorithm::TwoLevel), root: 2, uneven, in_place, ..case };
            case.check(&comm, &Host, &UNEVEN_HOSTS);
        }
    }
    comm.close().unwrap();
}

fn long_two_level_calls_need_no_room_in_sockets() {
    let network = ipv4(3);
    let small = "for side in r w; do echo 16384 16384 16384 >/proc/sys/net/ipv4/tcp_${side}mem; done";
    (0..3).for_each(|host| drop(network.shell(host, small)));
    network.job("long_calls", &UNEVEN_HOSTS, MASTER).run();
}
