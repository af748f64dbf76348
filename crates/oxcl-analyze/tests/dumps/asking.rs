//! Where the analyzer goes, starting from one rank's port. All addresses are on loopback, and held by the test.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use oxcl_analyze::{Input, Options, analyze};
use oxcl_serve::{Endpoint, Limits, Server, Site};
use oxcl_trace::dump::Dump;

use crate::made_up::job;

const HERE: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn dump<const RANK: usize>() -> Dump {
    job(1, 2, 8, None).swap_remove(RANK)
}

/// Two ranks on ports that follow each other. Rank 0 says that rank 1 is at what `told` makes of the truth, and the
/// process there says that it is rank `second`.
fn pair(host: IpAddr, second: usize, told: impl Fn(Endpoint) -> Endpoint) -> [Server; 2] {
    let serve = |address, rank, dump, endpoints: Vec<Endpoint>| {
        let site =
            Site { rank, world_size: 2, first_port: 0, token: None, dump, endpoints: endpoints.into() };
        Server::start(address, Arc::new(site), Limits::default())
    };
    let attempt = |_| {
        let other = serve(SocketAddr::new(host, 0), second, dump::<1> as fn() -> Dump, Vec::new()).unwrap();
        let port = other.address().port();
        let endpoint = told(Endpoint { rank: 1, host: (host != HERE).then_some(host), port });
        Some([serve(SocketAddr::new(HERE, port - 1), 0, dump::<0>, vec![endpoint]).ok()?, other])
    };
    (0..100).find_map(attempt).unwrap()
}

fn notes(first: &Server, follow: bool) -> Vec<String> {
    let mut input = Input::default();
    input.follow(follow);
    input.ask(&[first.address()], None).unwrap();
    analyze(&input, &Options::default()).unwrap().verdict.notes
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs a second loopback address")]
fn other_hosts_are_asked_only_on_request() {
    let ranks = pair([127, 0, 0, 2].into(), 1, |truth| truth);
    assert_eq!(notes(&ranks[0], false), ["Did not ask rank 1 at 127.0.0.2: add --follow to ask other hosts"]);
    assert_eq!(notes(&ranks[0], true), [""; 0]);
}

#[test]
fn an_answer_cannot_point_to_any_port() {
    let bystander = TcpListener::bind((HERE, 0)).unwrap();
    let port = bystander.local_addr().unwrap().port();
    let ranks = pair(HERE, 1, |truth| Endpoint { port, ..truth });
    assert_eq!(notes(&ranks[0], true), ["No dump from rank 1"]);
    bystander.set_nonblocking(true).unwrap();
    assert_eq!(bystander.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn a_rank_of_another_job_is_not_taken_for_ours() {
    let ranks = pair(HERE, 0, |truth| truth);
    assert!(notes(&ranks[0], false)[0].ends_with("a rank of another job listens there"));
}
