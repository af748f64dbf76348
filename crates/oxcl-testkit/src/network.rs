//! Hosts as namespaces, each with its own interfaces, name and mounts, and no route to anything else.
//!
//! They have no names in the file system, and end with the test's process even if it is killed.

use std::io::Read;
use std::process::{Child, Command, Stdio};

use crate::Job;

/// Names resolve by a private `/etc/hosts` alone.
const FURNISH: &str = "ip link set lo up; mount -t tmpfs none /mnt; : >/mnt/hosts; echo 'hosts: files' >/mnt/order; \
    mount --bind /mnt/hosts /etc/hosts; mount --bind /mnt/order /etc/nsswitch.conf; umount /mnt";

/// The process that holds some namespaces until its input closes.
struct Holder(Child);

impl Holder {
    fn start(unshare: &[String]) -> Result<Self, String> {
        let mut command = Command::new(&unshare[0]);
        command.args(&unshare[1..]).args(["--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"]);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut holder = Self(child.map_err(|error| format!("{}: {error}", unshare[0]))?);
        if holder.0.stdout.take().unwrap().read_exact(&mut [0]).is_err() {
            return Err(std::io::read_to_string(holder.0.stderr.take().unwrap()).unwrap());
        }
        Ok(holder)
    }

    fn enter(&self) -> Vec<String> {
        let words = format!("nsenter -t {} --user --net --mount --uts --preserve-credentials", self.0.id());
        words.split(' ').map(String::from).collect()
    }

    fn shell(&self, script: &str) -> Result<String, String> {
        let words = self.enter();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args(["sh", "-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")]);
        let output = command.output().map_err(|error| format!("nsenter: {error}"))?;
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

/// Hosts named `host0`, `host1` and so on. At first each has only loopback.
pub struct Network {
    switch: Holder,
    hosts: Vec<Holder>,
}

impl Network {
    /// Whether this process may make networks, and if not, why. For [`Suite::test_if`](crate::Suite::test_if).
    pub fn possible() -> Result<(), String> {
        let trial = Self::make(1).and_then(|network| network.wire("eth0", |_| "10.77.0.1/24".into()));
        trial.map_err(|why| format!("cannot make network namespaces: {}", why.trim()))
    }

    /// Makes `hosts` hosts.
    pub fn new(hosts: usize) -> Self {
        Self::make(hosts).unwrap()
    }

    fn make(hosts: usize) -> Result<Self, String> {
        let switch = Holder::start(&["unshare".into(), "--map-root-user".into()])?;
        let host = |number| {
            let holder = Holder::start(&[switch.enter(), vec!["unshare".into()]].concat())?;
            holder.shell(&format!("hostname host{number}; {FURNISH}")).map(|_| holder)
        };
        Ok(Self { hosts: (0..hosts).map(host).collect::<Result<_, _>>()?, switch })
    }

    /// Gives every host an `interface` on one new switch. `addresses` lists a host's, such as
    /// `10.77.0.1/24 fd77::1/64`.
    pub fn connect(self, interface: &str, addresses: impl Fn(usize) -> String) -> Self {
        self.wire(interface, addresses).unwrap();
        self
    }

    fn wire(&self, interface: &str, addresses: impl Fn(usize) -> String) -> Result<(), String> {
        self.switch.shell(&format!("ip link add {interface} up type bridge mcast_snooping 0"))?;
        for (number, host) in self.hosts.iter().enumerate() {
            let (port, pid) = (format!("{interface}-{number}"), host.0.id());
            self.switch.shell(&format!(
                "ip link add {port} up master {interface} type veth peer name {interface} netns {pid}"
            ))?;
            host.shell(&format!(
                "for each in {}; do case $each in *:*) flag=nodad;; *) flag=;; esac; \
                 ip address add $each dev {interface} $flag; done; ip link set {interface} up",
                addresses(number)
            ))?;
        }
        Ok(())
    }

    /// Runs a script on `host`, and returns what it printed. The test fails if it does.
    pub fn shell(&self, host: usize, script: &str) -> String {
        self.hosts[host].shell(script).unwrap_or_else(|why| panic!("`{script}` failed: {why}"))
    }

    /// The bytes that `host` has received on `interface`.
    pub fn received(&self, host: usize, interface: &str) -> u64 {
        let table = std::fs::read_to_string(format!("/proc/{}/net/dev", self.hosts[host].0.id())).unwrap();
        let row = table.lines().find_map(|line| line.trim().strip_prefix(interface)?.strip_prefix(':'));
        row.unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    /// The words that run a program on `host`.
    pub fn enter(&self, host: usize) -> Vec<String> {
        self.hosts[host].enter()
    }

    /// A job with each rank on the host that `placement` gives it. Rank 0 serves the store, known as `master`.
    pub fn job(&self, scenario: &str, placement: &[usize], master: &str) -> Job {
        let job = Job::new(scenario, placement.len()).wrapper(|rank| self.enter(placement[rank]));
        job.env("TORCHELASTIC_USE_AGENT_STORE", "").env("MASTER_ADDR", master).env("MASTER_PORT", 29500)
    }
}
