//! Good and bad clients of a port on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use oxcl_trace::dump::{Communicator, Dump, VERSION};

use crate::{Limits, Server, Site, Token, Unanswered, ask};

const PATIENCE: Duration = Duration::from_secs(60);
/// `getCommState` with an empty request, up to and without its two closing bytes.
const CALL: &[u8] = b"\x80\x01\x00\x01\x00\x00\x00\x0cgetCommState\x00\x00\x00\x07\x0c\x00\x01";

fn dump() -> Dump {
    let (mut dump, mut comm) = (Dump::default(), Communicator::default());
    comm.name = "a\"} 1\nevil\\\r".to_owned();
    (dump.version, dump.pid, dump.communicators) = (VERSION, 77, vec![comm]);
    dump
}

fn serve(secret: Option<&str>, limits: Limits) -> Server {
    let token = secret.map(Token::of);
    let site = Site { rank: 1, world_size: 2, first_port: 9000, token, dump, endpoints: Default::default() };
    Server::start(([127, 0, 0, 1], 0).into(), Arc::new(site), limits).unwrap()
}

/// Nothing runs out by itself within a test.
fn lasting() -> Limits {
    Limits { time: 10 * PATIENCE, idle: 10 * PATIENCE, ..Limits::default() }
}

fn connect(server: &Server) -> TcpStream {
    let socket = TcpStream::connect(server.address()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// All that the server says before it hangs up, which it must.
#[track_caller]
fn until_closed(mut socket: TcpStream) -> String {
    let mut answer = Vec::new();
    if let Err(error) = socket.read_to_end(&mut answer) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "the server did not hang up");
    }
    String::from_utf8_lossy(&answer).into_owned()
}

#[track_caller]
fn exchange(server: &Server, request: &[u8]) -> String {
    let mut socket = connect(server);
    _ = socket.write_all(request);
    until_closed(socket)
}

#[track_caller]
fn still_answers(server: &Server) {
    assert_eq!(ask(server.address(), None, false, PATIENCE).map(|answer| answer.dump), Ok(dump()));
}

#[test]
fn pages_are_served_and_names_stay_text() {
    let server = serve(None, lasting());
    let get = |path: &str| exchange(&server, format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes());
    let metrics = get("/metrics?x=1");
    assert!(
        metrics.starts_with("HTTP/1.1 200") && metrics.contains("comm_name=\"a\\\"} 1\\nevil\\\\\u{fffd}\"")
    );
    assert!(get("/targets").ends_with(r#"[{"targets":["127.0.0.1:9000","127.0.0.1:9001"]}]"#));
    assert!(get("/dump").ends_with(&dump().to_json()));
    assert!(get("/other").starts_with("HTTP/1.1 404"));
    assert!(exchange(&server, b"POST /dump HTTP/1.1\r\n\r\nbody").starts_with("HTTP/1.1 405"));
    assert!(exchange(&server, b"HELLO\r\n\r\n").starts_with("HTTP/1.1 400"));
}

#[test]
fn a_port_on_loopback_answers_to_no_domain() {
    let server = serve(None, lasting());
    let code = |host: &str| {
        exchange(&server, format!("GET /dump HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes())[9..12].to_owned()
    };
    let own = ["localhost:9001", "127.0.0.1:9001", "[::1]:9001", "node-0", "job.LOCALHOST"];
    assert_eq!(own.map(code), ["200"; 5]);
    assert_eq!(["site.example:9001", "127.0.0.1.example", "localhost.example."].map(code), ["403"; 3]);
}

#[test]
fn a_secret_shuts_out_clients_without_its_token() {
    let server = serve(Some("key"), lasting());
    let pid = |secret: Option<&str>| {
        ask(server.address(), secret.map(Token::of).as_ref(), false, PATIENCE).map(|answer| answer.dump.pid)
    };
    assert_eq!(
        [None, Some("other"), Some("key")].map(pid),
        [Err(Unanswered::Refused), Err(Unanswered::Refused), Ok(77)]
    );
    let status = |token: &str| {
        let request = format!("GET /metrics HTTP/1.1\r\nauthorization: Bearer {token}\r\n\r\n");
        exchange(&server, request.as_bytes())[9..12].to_owned()
    };
    // From `printf 'oxcl serve' | openssl dgst -sha256 -hmac key`.
    let token = "5ad3443a98279c59cb78ddfeb9e56bb01cbe7f348f8fdb127aafac0fcdaba21c";
    assert_eq!(["", "key", &token[..63], token].map(status), ["401", "401", "401", "200"]);
}

#[test]
fn long_requests_are_refused_without_waiting_for_them() {
    let server = serve(None, lasting());
    let header = format!("GET /metrics HTTP/1.1\r\nX: {}", "x".repeat(9000));
    assert!(exchange(&server, header.as_bytes()).starts_with("HTTP/1.1 431"));
    assert_eq!(exchange(&server, b"\x00\x10\x00\x00"), "");
    assert_eq!(exchange(&server, b"\x00\x00\x00\x00"), "");
    assert_eq!(exchange(&server, b"\x80\x01\x00\x01\x7f\xff\xff\xff"), "");
    assert!(exchange(&server, &[CALL, b"\x0b\x00\x01\x7f\xff\xff\xff"].concat()).contains("SizeLimit"));
    assert!(exchange(&server, &[CALL, &b"\x0c\x00\x09".repeat(100)].concat()).contains("DepthLimit"));
    // Many short fields, none of them too long by itself.
    assert!(exchange(&server, &[CALL, &b"\x02\x00\x09\x01".repeat(3000)].concat()).contains("EndOfFile"));
    still_answers(&server);
}

#[test]
fn silent_slow_and_idle_clients_run_out_of_time() {
    let short = Duration::from_millis(200);
    let server = serve(None, Limits { time: short, ..lasting() });
    assert_eq!(until_closed(connect(&server)), "");
    let mut dripping = connect(&server);
    let request = b"GET /".iter().chain([b'x'; 3000].iter());
    let cut_off = request.copied().any(|byte| {
        std::thread::sleep(short / 10);
        dripping.write_all(&[byte]).is_err()
    });
    assert!(cut_off);
    let server = serve(None, Limits { idle: short, ..lasting() });
    assert_eq!(
        exchange(&server, &[CALL, b"\0\0", CALL, b"\0\0"].concat()).matches("getCommState").count(),
        2
    );
}

#[test]
fn a_crowd_of_silent_clients_locks_nobody_out() {
    let server = serve(None, Limits { connections: 4, ..lasting() });
    let crowd: Vec<_> = (0..12).map(|_| connect(&server)).collect();
    still_answers(&server);
    crowd.into_iter().take(9).for_each(|socket| assert_eq!(until_closed(socket), ""));
}

#[test]
fn damaged_calls_harm_only_their_own_connection() {
    let (server, mut random) = (serve(None, lasting()), fastrand::Rng::with_seed(1));
    let call = [CALL, b"\x0b\x00\x01\x00\x00\x00\x02ab\x02\x00\x03\x01\0\0"].concat();
    let framed = [&(call.len() as u32).to_be_bytes(), &call[..]].concat();
    let mut answered = 0;
    for round in 0..300 {
        let mut request = [&call, &framed][round % 2].clone();
        let at = random.usize(..request.len());
        request[at] = random.u8(..);
        let mut socket = connect(&server);
        _ = (socket.write_all(&request), socket.shutdown(Shutdown::Write));
        answered += usize::from(until_closed(socket).contains("evil"));
    }
    assert!((1..300).contains(&answered));
    still_answers(&server);
}

#[test]
fn an_answer_that_promises_a_giant_list_is_refused() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let peer = std::thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        let reply = b"\x80\x01\x00\x02\x00\x00\x00\x0cgetCommState\x00\x00\x00\x01\x0c\x00\x00";
        socket.write_all(&[reply, &b"\x0f\x00\x08\x0c\x0f\x00\x00\x00"[..]].concat()).unwrap();
        until_closed(socket)
    });
    assert!(matches!(ask(address, None, false, PATIENCE), Err(Unanswered::Failed(_))));
    peer.join().unwrap();
}

#[test]
fn a_taken_port_is_named() {
    let server = serve(None, lasting());
    let site =
        Site { rank: 0, world_size: 1, first_port: 1, token: None, dump, endpoints: Default::default() };
    let error = Server::start(server.address(), Arc::new(site), lasting()).err().unwrap().to_string();
    assert!(
        error.starts_with(&format!("cannot serve on {}, as OXCL_SERVE asks", server.address())),
        "{error}"
    );
}
