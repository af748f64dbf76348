//! What every kind of link must do, run over real sockets, real shared memory and the example plugin.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxcl_core::settings::{Config, Hints};
use oxcl_core::{Protocol, Transport};
use oxcl_transport::{Doorbell, Lane, Link, LinkError, Links, Listener, Peers, sleep};

const KINDS: [Transport; 3] = [Transport::Shm, Transport::Tcp, Transport::Plugin];
const PATIENCE: Duration = Duration::from_secs(60);

fn job(transport: Transport, keys: &[u8]) -> Vec<Peers> {
    let mut hints = Hints::default();
    hints.set("transport", transport.name()).unwrap();
    let example = std::env::current_exe().unwrap().with_file_name("liboxcl_net_example.so");
    hints.set("net_plugin", example.to_str().unwrap()).unwrap();
    let config = Config::capture(&hints).unwrap();
    let listeners: Vec<_> = keys.iter().map(|_| Listener::bind(&config, true, None).unwrap()).collect();
    let cards: Vec<_> = listeners.iter().map(|listener| listener.card().clone()).collect();
    let start =
        |(rank, listener)| Peers::new(listener, rank, cards.clone(), [keys[rank]; 32], &config).unwrap();
    listeners.into_iter().enumerate().map(start).collect()
}

/// One end of a link. It sleeps for every wait, so a lost wake-up shows as a test that runs out of patience.
struct End {
    links: Links,
    doorbell: Arc<Doorbell>,
    peer: usize,
}

impl End {
    fn new(peers: &Peers, peer: usize) -> Self {
        let doorbell = Arc::new(Doorbell::new().unwrap());
        Self { links: Links::new(peers, Lane::PointToPoint, doorbell.clone()), doorbell, peer }
    }

    fn dialling(peers: &Peers, peer: usize) -> Self {
        let end = Self::new(peers, peer);
        end.links.request(peer);
        end
    }

    fn until<T>(
        &mut self,
        mut step: impl FnMut(&mut dyn Link) -> Result<Option<T>, LinkError>,
    ) -> Result<T, LinkError> {
        let start = Instant::now();
        loop {
            self.links.collect();
            if let Some(link) = self.links.get(self.peer)?
                && let Some(value) = step(link)?
            {
                return Ok(value);
            }
            sleep(self.links.open(|_| true), &self.doorbell, PATIENCE);
            assert!(start.elapsed() < PATIENCE, "nothing woke the link");
        }
    }

    fn send(&mut self, number: u64, payload: &[u8], protocol: Protocol) -> Result<(), LinkError> {
        self.until(|link| Ok(link.try_send([number, !number, 7], payload, protocol)?.then_some(())))?;
        self.until(|link| Ok(link.flush()?.then_some(())))
    }

    fn receive(&mut self, number: u64) -> Result<Vec<u8>, LinkError> {
        self.until(|link| {
            let Some(message) = link.peek()? else { return Ok(None) };
            assert_eq!(message.header, [number, !number, 7]);
            let payload = message.to_vec();
            link.release();
            link.flush()?;
            Ok(Some(payload))
        })
    }
}

fn message(number: u64, longest: usize) -> (Vec<u8>, Protocol) {
    let mut random = fastrand::Rng::with_seed(number);
    let len = match random.u8(..8) {
        0 => longest,
        1..5 => random.usize(..100),
        _ => random.usize(..20_000),
    };
    let mut payload = vec![0; len];
    random.fill(&mut payload);
    (payload, Protocol::ALL[random.usize(..2)])
}

#[test]
fn messages_arrive_whole_and_in_order_past_any_buffering() {
    for kind in KINDS {
        let peers = job(kind, &[1, 1]);
        let longest = peers[0].max_payload();
        let (mut sender, mut receiver) = (End::dialling(&peers[0], 1), End::new(&peers[1], 0));
        assert_eq!(sender.until(|link| Ok(Some(link.transport()))).unwrap(), kind);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for number in 0..1000 {
                    let (payload, protocol) = message(number, longest);
                    sender.send(number, &payload, protocol).unwrap();
                }
            });
            std::thread::sleep(Duration::from_millis(100));
            for number in 0..1000 {
                assert!(receiver.receive(number).unwrap() == message(number, longest).0);
            }
        });
    }
}

#[test]
fn two_ranks_that_dial_at_once_get_one_link() {
    for kind in KINDS {
        let peers = job(kind, &[1, 1]);
        for round in 0..50 {
            let groups: Vec<_> =
                peers.iter().map(|all| all.subgroup(&[1, 0], &round.to_string()).unwrap()).collect();
            let mut ends: Vec<_> =
                groups.iter().map(|group| End::dialling(group, 1 - group.rank())).collect();
            for (from, to) in [(0, 1), (1, 0)] {
                ends[from].send(round, &[from as u8; 100], Protocol::Simple).unwrap();
                assert_eq!(ends[to].receive(round).unwrap(), [from as u8; 100]);
            }
        }
    }
}

#[test]
fn what_was_sent_before_a_close_is_read_before_the_close_is() {
    for kind in KINDS {
        let peers = job(kind, &[1, 1]);
        let (mut sender, mut receiver) = (End::dialling(&peers[1], 0), End::new(&peers[0], 1));
        sender.send(0, &[5; 3000], Protocol::Simple).unwrap();
        drop(sender);
        assert_eq!(receiver.receive(0).unwrap(), [5; 3000]);
        assert!(matches!(receiver.receive(1), Err(LinkError::Closed)));
        let full = (0..100_000).find_map(|number| receiver.send(number, &[0; 4000], Protocol::Simple).err());
        assert!(matches!(full, Some(LinkError::Closed)));
    }
}

#[test]
fn a_rank_or_group_that_is_gone_refuses_at_once() {
    for kind in KINDS {
        let mut peers = job(kind, &[1, 1, 1]);
        peers.pop();
        assert!(matches!(End::dialling(&peers[0], 2).receive(0), Err(LinkError::Closed)));
        drop(peers[1].subgroup(&[0, 1], "pair"));
        let pair = peers[0].subgroup(&[0, 1], "pair").unwrap();
        assert!(matches!(End::dialling(&pair, 1).receive(0), Err(LinkError::Retired)));
    }
}

#[test]
fn a_rank_without_the_key_gets_no_link() {
    for kind in KINDS {
        let peers = job(kind, &[1, 2]);
        let mut listener = End::new(&peers[1], 0);
        assert!(matches!(End::dialling(&peers[0], 1).receive(0), Err(LinkError::Unreachable(_))));
        listener.links.collect();
        assert!(listener.links.known().is_empty());
    }
}

#[test]
fn stray_clients_delay_nobody() {
    let peers = job(Transport::Tcp, &[1, 1]);
    let port = peers[1].card(1).port();
    let words: [&[u8]; 4] = [b"", b"abc", b"GET / HTTP/1.1\r\n\r\n", &[0xff; 500]];
    let stray = |number: usize| {
        let mut client = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
        _ = client.write_all(words[number % 4]);
        client
    };
    let _strays: Vec<_> = (0..400).map(stray).collect();
    End::dialling(&peers[0], 1).send(0, b"hello", Protocol::Simple).unwrap();
    assert_eq!(End::new(&peers[1], 0).receive(0).unwrap(), b"hello");
}
