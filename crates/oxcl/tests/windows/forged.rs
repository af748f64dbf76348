//! Frames that no checked call would send. The origin is made by hand here, and the target is the real one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxcl_core::settings::{Config, Hints};
use oxcl_core::{Cause, Protocol};
use oxcl_engine::Context;
use oxcl_engine::wait::Patience;
use oxcl_engine::window::{Memory, Prepared};
use oxcl_testkit::Suite;
use oxcl_transport::{Doorbell, Header, Lane, Links, Listener, Peers};

const OUTSIDE: &str = "a put or get that lies outside its window";

pub fn register(suite: &mut Suite) {
    for transport in ["shm", "tcp"] {
        suite.test(format!("the_target_checks_every_frame::{transport}"), move || {
            forge(transport, [0, 57, 0], 8, OUTSIDE);
            forge(transport, [0, 0, 0], 65, OUTSIDE);
            forge(transport, [0, u64::MAX - 3, 0], 8, OUTSIDE);
            forge(transport, [3, 60, 5], 0, OUTSIDE);
            forge(transport, [3, 8, u64::MAX - 7], 0, OUTSIDE);
            forge(transport, [2, 4, 1], 0, "a signal for a slot that its window lacks");
            forge(transport, [99, 0, 0], 0, "a message that is no call on a window");
        });
    }
}

/// Sends a good put, the frame, and another good put to a part of 64 bytes and 4 slots.
fn forge(transport: &str, header: Header, payload: usize, complaint: &str) {
    let mut hints = Hints::default();
    hints.set("transport", transport).unwrap();
    let config = Config::capture(&hints).unwrap();
    let listeners = [0, 1].map(|_| Listener::bind(&config, true, None).unwrap());
    let (cards, mut ranks) = (listeners.each_ref().map(|listener| listener.card().clone()), 0..);
    let [origin, target] = listeners
        .map(|own| Peers::new(own, ranks.next().unwrap(), cards.to_vec(), [7; 32], &config).unwrap());

    let (context, mut memory) = (Context::new(target, config), [0u8; 192]);
    let given = Memory::Given { data: memory[64..].as_mut_ptr(), stream: None, owner: Box::new(()) };
    let patience = Patience { timeout: Duration::from_secs(60), interrupt: None, background: false };
    // SAFETY: `memory` is left alone until the window is dropped.
    let prepared = unsafe { Prepared::new(&context, given, 64, 4) }.unwrap();
    let window = prepared.connect(&context, 0, patience, |own| Ok(vec![own; 2])).unwrap();

    let group = origin.subgroup(&[0, 1], "window 0").unwrap();
    let mut links = Links::new(&group, Lane::Window(0), Arc::new(Doorbell::new().unwrap()));
    links.request(1);
    let mut unsent = vec![([0, 0, 0], vec![3; 8]), (header, vec![2; payload]), ([0, 56, 0], vec![1; 8])];
    let start = Instant::now();
    while !context.health.has_failed() {
        assert!(start.elapsed() < patience.timeout, "{header:?} was accepted");
        links.collect();
        if let Some(link) = links.get(1).unwrap() {
            unsent.pop_if(|(header, payload)| link.try_send(*header, payload, Protocol::Simple).unwrap());
            link.flush().unwrap();
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(context.health.check(), Err(Cause::broken(0, format!("it sent rank 1 {complaint}"))));
    drop(window);
    assert_eq!(memory[..], [&[0; 120][..], &[1; 8], &[0; 64]].concat());
}
