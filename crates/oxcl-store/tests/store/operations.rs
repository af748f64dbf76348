//! What our client must see from any server.

use std::time::Duration;

use oxcl_core::Error;
use oxcl_store::{ServerOptions, Store, StoreOptions, TcpStore};

use crate::{LONG, assert_says, connect, in_threads, serve};

pub fn all_operations(address: &str) {
    let store = TcpStore::connect(address, StoreOptions::default().prefix("ops")).unwrap();
    let keys_before = store.num_keys().unwrap();
    store.ping().unwrap();
    store.set("a", b"\0\xff").unwrap();
    store.append("a", b"!").unwrap();
    store.append("b", b"new").unwrap();
    assert_eq!(connect(address).get("ops/a", Duration::ZERO).unwrap(), b"\0\xff!");
    assert_eq!((store.add("n", 5).unwrap(), store.add("n", -7).unwrap()), (5, -2));
    store.multi_set(&[("c", b""), ("d", b"4")]).unwrap();
    assert_eq!(store.multi_get(&["n", "b", "c", "d"], LONG).unwrap(), [&b"-2"[..], b"new", b"", b"4"]);

    assert_eq!(store.compare_set("e", b"x", b"y").unwrap(), b"x");
    assert!(!store.check(&["a", "e"]).unwrap());
    assert_eq!(store.compare_set("e", b"", b"1").unwrap(), b"1");
    assert_eq!(store.compare_set("e", b"0", b"2").unwrap(), b"1");
    assert_eq!(store.compare_set("e", b"1", b"2").unwrap(), b"2");
    assert!(store.check(&["a", "e"]).unwrap());

    assert_eq!((store.delete("d").unwrap(), store.delete("d").unwrap()), (true, false));
    let mut keys = store.list_keys().unwrap();
    keys.sort();
    assert_eq!(keys, ["a", "b", "c", "e", "n"]);
    assert_eq!(store.num_keys().unwrap(), keys_before + 5);

    let waited = store.wait(&["a", "late"], Duration::from_millis(20));
    assert!(matches!(waited, Err(Error::Store { timed_out: true, .. })), "{waited:?}");
    in_threads(4, |thread| match thread {
        0 => store.set("late", b"here").unwrap(),
        _ => assert_eq!(store.get("late", Duration::MAX).unwrap(), b"here"),
    });

    store.queue_push("q", b"1").unwrap();
    store.queue_push("q", b"2").unwrap();
    assert_eq!((store.queue_len("q").unwrap(), store.check(&["q"]).unwrap()), (2, true));
    assert_eq!([store.queue_pop("q", LONG).unwrap(), store.queue_pop("q", LONG).unwrap()], [b"1", b"2"]);
    assert!(matches!(store.queue_pop("q", Duration::ZERO), Err(Error::Store { timed_out: true, .. })));
    let popped = in_threads(6, |thread| match thread {
        0..3 => store.queue_pop("q", LONG).unwrap()[0],
        _ => store.queue_push("q", &[1 << thread]).map(|()| 0).unwrap(),
    });
    assert_eq!(popped.iter().sum::<u8>(), 0b111_000);

    let mut largest: Vec<_> = (0..8 << 20).map(|index| (index % 251) as u8).collect();
    store.set("big", &largest).unwrap();
    assert!(store.get("big", LONG).unwrap() == largest);
    largest.push(0);
    assert_says(store.set("big", &largest), "the limit is 8388608");
    assert_says(store.set(&"k".repeat(9000), b""), "the limit is 8192");

    in_threads(8, |_| (0..100).for_each(|_| _ = store.add("shared", 1).unwrap()));
    assert_eq!(store.add("shared", 0).unwrap(), 800);
}

#[test]
fn our_client_on_our_server() {
    let (_server, address) = serve(ServerOptions::default());
    all_operations(&address);
}
