//! Our server's limits, secret and addresses, and how the client reaches it.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use oxcl_store::{Launch, ServerOptions, Store, StoreOptions, StoreServer, TcpStore};

use crate::*;

const VALIDATE: &[u8] = b"\0\xce\xf7\x85\x3c";

fn text(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

fn send(address: &str, parts: &[&[u8]]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(LONG)).unwrap();
    stream.write_all(&parts.concat()).unwrap();
    stream
}

#[track_caller]
fn assert_hangs_up(mut stream: TcpStream) {
    let read = stream.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(read, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{read:?}");
}

#[test]
fn stray_and_stuck_clients_hold_up_nobody() {
    let (_server, address) = serve(ServerOptions::default().max_connections(4));
    let store = connect(&address);
    store.set("big", &vec![1; 8 << 20]).unwrap();
    let _never_reads = send(&address, &[VALIDATE, &[&[3][..], &text(b"/big")].concat().repeat(500)]);
    let _half_a_request = send(&address, &[VALIDATE, &[1, 5]]);
    assert_hangs_up(send(&address, &[b"GET / HTTP/1.1\r\n\r\n"]));
    drop(send(&address, &[]));
    let _silent: Vec<_> = (0..20).map(|index| send(&address, &[&VALIDATE[..index % 4]])).collect();
    assert_eq!(connect(&address).add("n", 1).unwrap(), 1);
    assert_eq!(store.add("n", 1).unwrap(), 2);
}

#[test]
fn requests_past_a_limit_are_refused_from_their_header() {
    let (_server, address) = serve(ServerOptions::default());
    let size = |size: u64| size.to_le_bytes();
    assert_hangs_up(send(&address, &[VALIDATE, &[1], &size(8193)]));
    assert_hangs_up(send(&address, &[VALIDATE, &[1], &text(b"k"), &size((8 << 20) + 1)]));
    assert_hangs_up(send(&address, &[VALIDATE, &[6], &size(u64::MAX)]));
    assert_hangs_up(send(&address, &[VALIDATE, &[18]]));
    assert_hangs_up(send(&address, &[&[7]]));
}

#[test]
fn a_full_store_refuses_and_loses_nothing() {
    let (_server, address) = serve(ServerOptions::default().max_bytes(100_000).max_connections(2));
    let store = connect(&address);
    store.set("a", &[1; 60_000]).unwrap();
    assert_says(store.set("b", &[2; 60_000]), "past a limit");
    assert_says(store.append("a", &[2; 60_000]), "past a limit");
    assert_says(store.queue_push("q", &[2; 60_000]), "past a limit");
    assert_says(store.add("a", 1), "non-number");
    assert_eq!(store.get("a", LONG).unwrap(), [1; 60_000]);
    store.delete("a").unwrap();
    store.set("b", &[2; 60_000]).unwrap();

    let _second = connect(&address);
    assert_hangs_up(send(&address, &[VALIDATE, b"\x0dping"]));
}

#[test]
fn requests_sent_just_before_closing_count() {
    let (_server, address) = serve(ServerOptions::default());
    drop(send(&address, &[VALIDATE, &[1], &text(b"/last"), &text(b"words")]));
    assert_eq!(connect(&address).get("last", LONG).unwrap(), b"words");
}

#[test]
fn a_secret_is_demanded_and_never_sent() {
    let secret = "correct horse battery staple";
    let (_server, address) = serve(ServerOptions::default().secret(Some(secret)));
    let with = |address: &str, secret| TcpStore::connect(address, StoreOptions::default().secret(secret));
    assert_says(with(&address, None), "none is set here");
    assert_says(with(&address, Some("wrong")), "different secret");

    // A relay of our own records what one honest client sends.
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let sent = std::thread::scope(|scope| {
        scope.spawn(|| {
            with(&relay.local_addr().unwrap().to_string(), Some(secret)).unwrap().set("k", b"v").unwrap()
        });
        let (mut client, mut server) = (relay.accept().unwrap().0, send(&address, &[]));
        let (mut from, mut to) = (server.try_clone().unwrap(), client.try_clone().unwrap());
        scope.spawn(move || std::io::copy(&mut from, &mut to));
        let (mut sent, mut buffer) = (Vec::new(), [0; 256]);
        while let read @ 1.. = client.read(&mut buffer).unwrap() {
            sent.extend_from_slice(&buffer[..read]);
            server.write_all(&buffer[..read]).unwrap();
        }
        server.shutdown(std::net::Shutdown::Both).unwrap();
        sent
    });
    assert!(!sent.windows(7).any(|window| window == b"battery"));

    assert_hangs_up(send(&address, &[VALIDATE, &[3], &text(b"/k")]));
    let store = with(&address, Some(secret)).unwrap();
    assert!(store.delete("k").unwrap());
    _ = send(&address, &[&sent]).read_to_end(&mut Vec::new());
    assert!(!store.check(&["k"]).unwrap(), "a recorded proof was accepted again");
    assert!(!format!("{store:?}").contains("battery"));
}

#[test]
fn a_busy_port_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    for host in ["127.0.0.1", "localhost"] {
        let launch = Launch::new(0, 2, &format!("{host}:{port}")).unwrap();
        assert_says(launch.open_store(None, LONG), &format!("port {port} is in use"));
    }
}

#[test]
fn localhost_is_served_in_both_families() {
    if let Err(error) = TcpListener::bind("[::1]:0") {
        return skip(&format!("no IPv6 loopback: {error}"));
    }
    let server = StoreServer::bind("localhost:0", ServerOptions::default()).unwrap();
    for (count, host) in (1..).zip(["127.0.0.1", "[::1]", "::1", "localhost"]) {
        assert_eq!(connect(&format!("{host}:{}", server.port())).add("n", 1).unwrap(), count);
    }
    let only_v6 = StoreServer::bind(&format!("[::1]:{}", free_port()), ServerOptions::default()).unwrap();
    connect(&format!("localhost:{}", only_v6.port())).ping().unwrap();
}

#[test]
fn a_master_that_never_comes_is_described() {
    let address = free_address();
    let outcome = Launch::new(1, 2, &address).unwrap().open_store(None, Duration::from_millis(200));
    assert_blames(&outcome, &[0], &format!("attempts; {address}: "));

    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let options = StoreOptions::default().timeout(Duration::from_millis(200));
    assert_says(TcpStore::connect(&mute.local_addr().unwrap().to_string(), options), "no answer in time");
}
