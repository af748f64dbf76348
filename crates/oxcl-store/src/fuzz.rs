//! Seeded fuzzing of everything here that parses a peer's bytes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;
use oxcl_core::Result;

use crate::wire::{Request, Unparsed};
use crate::{JoinRequest, ServerOptions, Store, StoreOptions, StoreServer, TcpStore, UniqueId, join};

fn request(rng: &mut Rng) -> Request<'static> {
    let mut word = || -> &'static [u8] { [&b""[..], b"a", b"b", b"-7", &[9; 600]][rng.usize(..5)] };
    let (a, b, c) = (word(), word(), word());
    let all = [
        Request::Validate,
        Request::Set(a, b),
        Request::CompareSet { key: a, expected: b, desired: c },
        Request::Get(a),
        Request::Add(a, rng.i64(..)),
        Request::Check(vec![a, b]),
        Request::Wait(vec![a, b, c]),
        Request::NumKeys,
        Request::Delete(a),
        Request::Append(a, b),
        Request::MultiGet(vec![a, b]),
        Request::MultiSet(vec![(a, b), (c, a)]),
        Request::CancelWait,
        Request::Ping([1, 2, 3, 4]),
        Request::QueuePush(a, b),
        Request::QueuePop(a),
        Request::QueueLen(a),
        Request::ListKeys,
    ];
    rng.choice(all).unwrap()
}

fn damage(rng: &mut Rng, bytes: &mut Vec<u8>) {
    let at = rng.usize(..=bytes.len());
    match rng.u8(..4) {
        0 => bytes.truncate(at),
        1 => bytes.insert(at, rng.u8(..)),
        2 => bytes.iter_mut().skip(at).take(8).for_each(|byte| *byte = 0xff),
        _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
    }
}

fn serve() -> (StoreServer, String) {
    let server = StoreServer::bind("127.0.0.1:0", ServerOptions::default()).unwrap();
    let address = format!("127.0.0.1:{}", server.port());
    (server, address)
}

#[test]
fn a_request_parses_to_what_its_bytes_say() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..20_000 {
        let (request, mut bytes) = (request(&mut rng), Vec::new());
        request.encode(&mut bytes).unwrap();
        assert_eq!(Request::parse(&bytes), Ok((request, bytes.len())));
        let cut = rng.usize(..bytes.len());
        let part = Request::parse(&bytes[..cut]);
        assert!(matches!(part, Err(Unparsed::Needs(needs)) if cut < needs && needs <= bytes.len()));
        damage(&mut rng, &mut bytes);
        if let Ok((request, len)) = Request::parse(&bytes) {
            let mut again = Vec::new();
            request.encode(&mut again).unwrap();
            assert_eq!(again, bytes[..len]);
        }
    }
}

#[test]
fn the_server_outlives_damaged_requests() {
    let ((_server, address), mut rng) = (serve(), Rng::with_seed(2));
    let bystander = TcpStore::connect(&address, StoreOptions::default()).unwrap();
    for round in 1..=500 {
        let mut bytes = Vec::new();
        Request::Validate.encode(&mut bytes).unwrap();
        (0..20).for_each(|_| request(&mut rng).encode(&mut bytes).unwrap());
        damage(&mut rng, &mut bytes);
        let mut stream = TcpStream::connect(&address).unwrap();
        _ = (stream.write_all(&bytes), stream.shutdown(Shutdown::Write), stream.read_to_end(&mut bytes));
        assert_eq!(bystander.add("rounds", 1).unwrap(), round);
    }
}

#[test]
fn the_client_outlives_damaged_replies() {
    let mut rng = Rng::with_seed(3);
    let mut refused = 0;
    for _ in 0..300 {
        let list =
            [&2_u64.to_le_bytes()[..], &2_u64.to_le_bytes(), b"/a", &2_u64.to_le_bytes(), b"/b"].concat();
        let mut reply = list.clone();
        damage(&mut rng, &mut reply);
        let intact = reply.starts_with(&list);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let mock = std::thread::spawn(move || {
            let (mut stream, mut greeting) = (listener.accept().unwrap().0, [0; 51]);
            stream.read_exact(&mut greeting[..10]).unwrap();
            stream.write_all(&greeting[6..10]).unwrap();
            stream.read_exact(&mut greeting).unwrap();
            stream.write_all(&greeting[19..43]).unwrap();
            stream.read_exact(&mut [0]).unwrap();
            stream.write_all(&reply).unwrap();
        });
        match TcpStore::connect(&address, StoreOptions::default()).unwrap().list_keys() {
            Ok(keys) => assert!(!intact || keys == ["a", "b"]),
            Err(_) => refused += 1,
        }
        mock.join().unwrap();
    }
    assert!(refused > 100);
}

/// Damages the one value that it reads after `left` others.
struct Damaging(TcpStore, Mutex<(Rng, isize)>);

impl Store for Damaging {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.set(key, value)
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        let mut value = self.0.get(key, timeout)?;
        let (rng, left) = &mut *self.1.lock().unwrap();
        if *left == 0 {
            damage(rng, &mut value);
        }
        *left -= 1;
        Ok(value)
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.0.add(key, delta)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.0.compare_set(key, expected, desired)
    }

    fn check(&self, keys: &[&str]) -> Result<bool> {
        self.0.check(keys)
    }
}

#[test]
fn a_damaged_message_never_makes_a_wrong_roster() {
    let attempt = |seed: u64| {
        let (_server, address) = serve();
        let store = TcpStore::connect(&address, StoreOptions::default()).unwrap();
        // The second of the two rounds reads the first one's bookmark.
        let store = Damaging(store, Mutex::new((Rng::with_seed(seed), seed as isize % 12)));
        let rank = |rank: usize, round: u8| {
            let (card, timeout) = (Ok(vec![rank as u8, round]), Duration::from_secs(2));
            join(
                &store,
                &JoinRequest {
                    rank,
                    world_size: 2,
                    card,
                    agreed: vec![],
                    secret: None,
                    timeout,
                    name: None,
                    fixed_ranks: false,
                },
            )
        };
        let mut failures = 0;
        for round in 0..2 {
            let outcomes = std::thread::scope(|scope| {
                let other = scope.spawn(|| rank(1, round));
                [rank(0, round), other.join().unwrap()]
            });
            for outcome in outcomes {
                match outcome {
                    Ok(roster) => assert_eq!(roster.cards, [[0, round], [1, round]], "seed {seed}"),
                    Err(_) => failures += 1,
                }
            }
        }
        failures
    };
    let attempts: Vec<_> = (0..48).map(|seed| std::thread::spawn(move || attempt(seed))).collect();
    assert!(attempts.into_iter().map(|attempt| attempt.join().unwrap()).sum::<usize>() > 0);
}

#[test]
fn a_damaged_id_is_refused() {
    let (id, mut rng) = (UniqueId::generate_loopback().unwrap(), Rng::with_seed(4));
    for _ in 0..2000 {
        let mut bytes = id.to_bytes().to_vec();
        damage(&mut rng, &mut bytes);
        assert_eq!(UniqueId::from_bytes(&bytes).ok(), (bytes == id.to_bytes()).then(|| id.clone()));
    }
    assert!(UniqueId::from_bytes(&[0; 128]).is_err());
}
