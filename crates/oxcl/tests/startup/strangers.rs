//! Callers that are not of the job, and what a secret does about them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use oxcl::store::{Store, StoreOptions, TcpStore};

use crate::*;

const SECRET: &str = "a secret of this test alone";

pub fn register(suite: &mut Suite) {
    tests!(suite, if || has(&["ss", "-V"]); stray_clients_delay_nothing);
    tests!(suite; a_rank_without_the_secret_stays_out, a_client_without_the_secret_stays_out, the_secret_is_not_sent);
}

fn stray_clients_delay_nothing() {
    let address = own_address();
    let mut first = by_hand("sum", &address, &[(0, 3)]).env("OXCL_TRANSPORT", "tcp").spawn();
    let pid = first.pid(0);
    first.until("the ports for the store and for links", |_| listening(&[], pid).len() == 2);
    let mut strays = Vec::new();
    for port in listening(&[], pid) {
        drop(TcpStream::connect(&port).unwrap());
        for bytes in [&b""[..], b"abc", b"GET / HTTP/1.1\r\n\r\n", &[b'x'; 500]] {
            let mut stray = TcpStream::connect(&port).unwrap();
            stray.write_all(bytes).unwrap();
            strays.push(stray);
        }
    }
    // Shorter than either port's patience with a silent caller.
    by_hand("sum", &address, &[(1, 3), (2, 3)]).env("OXCL_TRANSPORT", "tcp").env("OXCL_TIMEOUT", 9).run();
    first.expect(0, "is right");
}

fn a_rank_without_the_secret_stays_out() {
    let secrets = |odd| move |rank| if rank == 1 { odd } else { SECRET };
    let on_our_store = by_hand("sum", &own_address(), &[(0, 3), (1, 3), (2, 3)]);
    let on_an_open_store = Job::new("sum", 3).deadline(BEFORE_TIMEOUT);
    let jobs = [(on_our_store, ""), (on_an_open_store, "another")];
    for running in jobs.map(|(job, odd)| job.env_by_rank("OXCL_SECRET", secrets(odd)).spawn()) {
        assert_refused(&running.wait(), &["blames [1]", "OXCL_SECRET"]);
    }
}

fn a_client_without_the_secret_stays_out() {
    let address = own_address();
    let mut running =
        by_hand("sum", &address, &[(0, 2), (1, 2)]).env("OXCL_SECRET", SECRET).argument("stay").spawn();
    running.expect(0, "is right");
    let connect = |secret| {
        TcpStore::connect(&format!("{}:{}", address.0, address.1), StoreOptions::default().secret(secret))
    };
    for secret in [None, Some("another")] {
        assert!(connect(secret).unwrap_err().to_string().contains("OXCL_SECRET"));
    }
    assert!(connect(Some(SECRET)).unwrap().check(&["oxcl/join/tickets"]).unwrap());
}

/// Rank 1 reaches the store through a relay that keeps a copy of both directions.
fn the_secret_is_not_sent() {
    let (store, relay) = (own_address(), own_address());
    let listener = TcpListener::bind((&*relay.0, relay.1)).unwrap();
    let mut first = by_hand("sum", &store, &[(0, 2)]).env("OXCL_SECRET", SECRET).spawn();
    first.until("the store", |_| TcpStream::connect((&*store.0, store.1)).is_ok());
    let seen = Arc::new(Mutex::new(Vec::<u8>::new()));
    let copy = seen.clone();
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let far = TcpStream::connect((&*store.0, store.1)).unwrap();
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                let (copy, mut bytes) = (copy.clone(), [0; 4096]);
                std::thread::spawn(move || {
                    while let Ok(read @ 1..) = from.read(&mut bytes) {
                        copy.lock().unwrap().extend(&bytes[..read]);
                        _ = to.write_all(&bytes[..read]);
                    }
                    to.shutdown(std::net::Shutdown::Both)
                });
            }
        }
    });
    by_hand("sum", &relay, &[(1, 2)]).env("OXCL_SECRET", SECRET).run();
    let seen = String::from_utf8_lossy(&seen.lock().unwrap()).into_owned();
    assert!(seen.contains("oxcl/join/tickets") && !seen.contains(SECRET));
}
