//! Groups of threads: how they form, and how they fail.

use std::collections::HashSet;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use oxcl_store::{Launch, Roster, Store, UniqueId, join};

use crate::*;

const SHORT: Duration = Duration::from_millis(1500);

/// Joins as a process would that exits straight afterwards.
fn start(address: &str, external: bool, request: &JoinRequest) -> Result<Roster> {
    let launch =
        Launch { store_is_external: external, ..Launch::new(request.rank, request.world_size, address)? };
    join(&*launch.open_store(request.secret.as_deref(), LONG)?.store, request)
}

fn start_all(address: &str, external: bool, requests: &[JoinRequest]) -> Vec<Result<Roster>> {
    let began = Instant::now();
    let outcomes = in_threads(requests.len(), |index| start(address, external, &requests[index]));
    assert!(began.elapsed() < LONG / 2, "only the timeout ended it: {outcomes:?}");
    outcomes
}

fn group(size: usize, change: impl Fn(&mut JoinRequest)) -> Vec<JoinRequest> {
    let mut requests: Vec<_> = (0..size).map(|rank| request(rank, size)).collect();
    requests.iter_mut().for_each(change);
    requests
}

#[track_caller]
fn form(address: &str, external: bool, requests: &[JoinRequest]) -> Roster {
    let mut rosters: Vec<_> =
        start_all(address, external, requests).into_iter().map(Result::unwrap).collect();
    assert!(rosters[0].cards.iter().eq(requests.iter().map(|request| request.card.as_ref().unwrap())));
    assert!(rosters.iter().all(|roster| *roster == rosters[0]));
    rosters.swap_remove(0)
}

/// Each kind of failure reaches every rank, and the next attempt is none the worse for it.
fn failures(address: &str, external: bool) {
    let fails = |requests: &[JoinRequest], culprits: &[usize], words: &str| {
        start_all(address, external, requests)
            .iter()
            .for_each(|outcome| assert_blames(outcome, culprits, words));
        form(address, external, &group(3, |_| ()));
    };
    fails(&[request(0, 3), request(1, 3), request(1, 3)], &[1], "duplicate rank 1");
    fails(&[request(0, 3), request(1, 2), request(2, 3)], &[1], "3 on ranks 0, 2; 2 on rank 1");
    fails(&[request(0, 3), request(1, 3), request(2, 4)], &[2], "world size");
    fails(&[request(0, 4), request(1, 3), request(2, 3)], &[0], "world size");
    let setting = |request: &mut JoinRequest| {
        let transport = if request.rank == 2 { "tcp" } else { "auto" };
        request.agreed.push(("OXCL_TRANSPORT".into(), transport.into(), transport.into()));
        request.agreed.push(("spelt differently".into(), "1024".into(), request.rank.to_string()));
    };
    fails(&group(3, setting), &[2], r#"differ in OXCL_TRANSPORT: "auto" on ranks 0, 1; "tcp" on rank 2"#);
    for culprit in [0, 2] {
        let mut requests = group(3, |_| ());
        requests[culprit].card = Err("too many open files".into());
        fails(&requests, &[culprit], "cannot go on: too many open files");
    }
    for odd_secret in [None, Some("other".to_owned())] {
        let mut requests = group(3, |request| request.secret = Some("secret".into()));
        requests[1].secret = odd_secret;
        fails(&requests, &[1], "OXCL_SECRET");
    }
    for impatient in [0, 3] {
        let mut requests =
            group(5, |request| request.timeout = if request.rank == impatient { SHORT } else { LONG });
        requests.retain(|request| ![2, 4].contains(&request.rank));
        fails(&requests, &[2, 4], "ranks 2, 4 are missing");
    }
}

pub fn on_a_lasting_store(address: &str) {
    let store = connect(address);
    let (mut keys, mut prefixes, mut sizes) = (HashSet::new(), HashSet::new(), Vec::new());
    for round in 0..30_u8 {
        let roster =
            form(address, true, &group(4, |request| request.card = Ok(vec![round, request.rank as u8])));
        assert!(keys.insert(roster.job_key) && prefixes.insert(roster.prefix));
        sizes.push(store.num_keys().unwrap());
    }
    assert!(sizes[29] < sizes[0] + 20, "the store grows: {sizes:?}");

    failures(address, true);
    for outcome in start_all(address, true, &[request(0, 3), request(0, 3), request(1, 3)]) {
        assert_blames(&outcome, &[0], "duplicate rank 0");
    }
    let alone = JoinRequest { timeout: Duration::from_millis(100), ..request(1, 2) };
    assert_blames(&start(address, true, &alone), &[0], "rank 0 is missing");

    // Together, past the limit on one value.
    form(address, true, &group(20, |request| request.card = Ok(vec![request.rank as u8; 450_000])));
}

#[test]
fn groups_form_and_fail_on_our_lasting_store() {
    let (_server, address) = serve(ServerOptions::default());
    on_a_lasting_store(&address);
}

#[test]
fn failures_reach_every_rank_though_the_store_ends_with_rank_0() {
    failures(&free_address(), false);
}

#[test]
fn groups_of_many_sizes_form() {
    for size in [1, 2, 3, 8, 128] {
        form(&free_address(), false, &group(size, |request| request.secret = Some("secret".into())));
    }
    let alone = Launch::default().open_store(None, LONG).unwrap();
    assert!(alone.loopback && alone.local_ip.unwrap().is_loopback());
    assert_eq!(join(&*alone.store, &request(0, 1)).unwrap().cards.len(), 1);
}

#[test]
fn groups_follow_each_other_while_rank_0_replaces_its_server() {
    let address = free_address();
    let keys = in_threads(4, |rank| {
        let mut kept = None;
        let rounds = (0..200).map(|round| {
            let meeting = Launch::new(rank, 4, &address).unwrap().open_store(None, LONG).unwrap();
            let roster = join(&*meeting.store, &request(rank, 4)).unwrap();
            drop(std::mem::replace(&mut kept, (round % 3 == 0).then_some(meeting)));
            roster.job_key
        });
        rounds.collect::<Vec<_>>()
    });
    assert!(keys.iter().all(|theirs| *theirs == keys[0]));
    assert_eq!(keys[0].iter().collect::<HashSet<_>>().len(), 200);
    assert!(TcpStream::connect(&address).is_err(), "the server outlived its users");
}

#[test]
fn a_rank_that_comes_after_the_failure_hears_of_it_and_an_eager_retry_does_not() {
    let address = free_address();
    let first_has_heard = std::sync::Barrier::new(2);
    in_threads(3, |rank| {
        let mut first = request(rank, 3);
        if rank == 0 {
            first.card = Err("no such backend".into());
        } else if rank == 2 {
            first_has_heard.wait();
            std::thread::sleep(Duration::from_millis(100));
        }
        assert_blames(&start(&address, false, &first), &[0], "no such backend");
        if rank == 1 {
            first_has_heard.wait();
        }
        start(&address, false, &request(rank, 3)).unwrap();
    });
}

#[test]
fn a_rank_that_dies_holding_a_ticket_blocks_nobody() {
    let (_server, address) = serve(ServerOptions::default());
    let store = connect(&address);
    in_threads(2, |rank| {
        if rank == 1 {
            eventually(|| store.add("oxcl/join/tickets", 0).unwrap() > 0);
            store.add("oxcl/join/tickets", 1).unwrap();
        }
        join(&store, &request(rank, 2)).unwrap();
    });
}

#[test]
fn the_job_key_is_not_in_the_store() {
    let (_server, address) = serve(ServerOptions::default());
    let key = form(&address, true, &group(2, |request| request.secret = Some("secret".into()))).job_key;
    let store = connect(&address);
    let values: Vec<_> =
        store.list_keys().unwrap().iter().flat_map(|key| store.get(key, LONG).unwrap()).collect();
    assert!(!values.is_empty() && !values.windows(16).any(|window| window == &key[..16]));
}

#[test]
fn an_id_forms_a_group_and_then_its_server_goes() {
    let id = UniqueId::generate_loopback().unwrap();
    let bytes = id.to_bytes();
    let address = format!("127.0.0.1:{}", u16::from_le_bytes([bytes[6], bytes[7]]));
    assert_says(TcpStore::connect(&address, StoreOptions::default()), "demands a secret");
    let meetings = in_threads(3, |rank| {
        let meeting = UniqueId::from_bytes(&bytes).unwrap().open_store(LONG).unwrap();
        assert_eq!(join(&*meeting.store, &request(rank, 3)).unwrap().cards.len(), 3);
        meeting
    });
    assert!(meetings[0].loopback);
    meetings[1].store.set("later", b"use").unwrap();
    drop(meetings);
    // Binding, unlike connecting, cannot reach whoever has the port next.
    eventually(|| std::net::TcpListener::bind(&address).is_ok());
}

#[test]
fn one_rank_too_many_is_noticed_though_the_rest_would_make_a_group() {
    for (extra, words) in [(request(2, 3), "world size"), (request(1, 2), "duplicate rank 1")] {
        let (_server, address) = serve(ServerOptions::default());
        let (store, requests) = (connect(&address), [request(0, 2), request(1, 2), extra]);
        in_threads(3, |index| {
            eventually(|| index > 0 || store.add("oxcl/join/tickets", 0).unwrap() == 2);
            assert_blames(&join(&store, &requests[index]), &[requests[2].rank], words);
        });
    }
}

#[test]
fn jobs_on_one_derived_port_do_not_mix() {
    let address = free_address();
    let start = |job: &str, rank, secret: &str| {
        let launch = Launch { job: Some(job.into()), ..Launch::new(rank, 2, &address)? };
        let request = JoinRequest { card: Ok(job.into()), ..request(rank, 2) };
        join(&*launch.open_store(Some(secret), LONG)?.store, &request)
    };
    in_threads(4, |index| {
        let job = ["a", "b"][index / 2];
        assert_eq!(start(job, index % 2, "secret").unwrap().cards, [job.as_bytes(); 2]);
    });
    in_threads(2, |rank| assert_blames(&start("c", rank, ["secret", "other"][rank]), &[1], "OXCL_SECRET"));
}
