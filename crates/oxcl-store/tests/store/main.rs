//! The store and rendezvous, with real sockets, threads and processes, and against PyTorch.

mod operations;
#[cfg(target_os = "linux")]
mod processes;
mod rendezvous;
mod server;
mod torch;

use std::io::Write;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use oxcl_core::{Error, Result};
use oxcl_store::{JoinRequest, ServerOptions, StoreOptions, StoreServer, TcpStore};

/// A deadline that only a hang reaches.
const LONG: Duration = Duration::from_secs(60);

/// Goes past the harness's capture, so that the skip is seen.
fn skip(reason: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    _ = writeln!(std::io::stderr(), "SKIPPED {test}: {reason}");
}

fn serve(options: ServerOptions) -> (StoreServer, String) {
    let server = StoreServer::bind("127.0.0.1:0", options).unwrap();
    let address = format!("127.0.0.1:{}", server.port());
    (server, address)
}

fn connect(address: &str) -> TcpStore {
    TcpStore::connect(address, StoreOptions::default().timeout(LONG)).unwrap()
}

/// A port below the ephemeral range, so that no other test's socket takes it while it is not in use.
fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 200) as u16 * 40;
    let ports = std::iter::repeat_with(|| first + NEXT.fetch_add(1, Ordering::Relaxed));
    ports.take(1000).find(|&port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

fn free_address() -> String {
    format!("127.0.0.1:{}", free_port())
}

fn request(rank: usize, world_size: usize) -> JoinRequest {
    let card = Ok(rank.to_le_bytes().repeat(25));
    JoinRequest {
        rank,
        world_size,
        card,
        agreed: Vec::new(),
        secret: None,
        timeout: LONG,
        name: None,
        fixed_ranks: false,
    }
}

fn in_threads<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

#[track_caller]
fn assert_blames<T: std::fmt::Debug>(result: &Result<T>, culprits: &[usize], words: &str) {
    let blames = matches!(result, Err(Error::Startup { message, ranks }) if ranks == culprits && message.contains(words));
    assert!(blames, "expected {culprits:?} and {words:?}, got {result:?}");
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let start = std::time::Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG);
        std::thread::sleep(Duration::from_millis(5));
    }
}
