//! Both ways against real PyTorch, run by the `python3` on `PATH`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use oxcl_store::{Launch, ServerOptions, Store, StoreOptions, TcpStore};

use crate::{LONG, connect, in_threads, operations, rendezvous, serve, skip};

struct Peer(Child);

impl Peer {
    /// Starts the script with `input`, and reads its first line.
    fn start(arguments: &[&str], input: &str) -> Option<(Self, String)> {
        let mut command = Command::new("python3");
        command
            .args(["-c", include_str!("torch_peer.py")])
            .args(arguments)
            .env("TORCH_CPP_LOG_LEVEL", "FATAL");
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut peer = Self(child.inspect_err(|error| skip(&format!("no python3: {error}"))).ok()?);
        _ = writeln!(peer.0.stdin.as_mut().unwrap(), "{input}");
        let mut line = String::new();
        BufReader::new(peer.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        if let Some(reason) = line.strip_prefix("skip: ") {
            skip(reason.trim());
            return None;
        }
        assert!(!line.is_empty(), "the script failed");
        Some((peer, line.trim().to_owned()))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn its_client_on_our_server() {
    let (server, address) = serve(ServerOptions::default());
    let (locked, locked_address) = serve(ServerOptions::default().secret(Some("s")));
    let insider = TcpStore::connect(&locked_address, StoreOptions::default().secret(Some("s"))).unwrap();
    insider.set("key", b"private").unwrap();
    let store = connect(&address);
    store.set("from_rust", b"\0\xff").unwrap();
    let arguments = ["client", &server.port().to_string()];
    let Some((_peer, outcome)) = Peer::start(&arguments, &locked.port().to_string()) else { return };
    assert_eq!(outcome, "passed");
    assert_eq!(store.get("d", LONG).unwrap(), b"2");
}

#[test]
fn our_client_and_rendezvous_on_its_server() {
    let Some((_peer, port)) = Peer::start(&["server"], "") else { return };
    let address = format!("127.0.0.1:{port}");
    connect(&address).get("ready", LONG).unwrap();
    operations::all_operations(&address);
    rendezvous::on_a_lasting_store(&address);
    #[cfg(target_os = "linux")]
    crate::processes::restarts(&address);
}

#[test]
fn its_rank_0_counts_our_ranks_even_with_a_secret() {
    let Some((_peer, port)) = Peer::start(&["host"], "") else { return };
    in_threads(2, |index| {
        let launch = Launch::new(1 + index, 3, &format!("127.0.0.1:{port}")).unwrap();
        let meeting = launch.open_store(Some("secret"), LONG).unwrap();
        assert_eq!(meeting.store.get("ready", LONG).unwrap(), b"yes");
    });
}
