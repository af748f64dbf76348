//! The unpack kernel, on queues laid out by the byte offsets of NCCL's `netUnpackMeta`.

use std::sync::Arc;

use fastrand::Rng;
use oxcl_cuda::{OwnedStream, Slice, placement, unpack, unpack_unless};

use crate::{Mirror, stream};

const ROW_BYTES: usize = 2048 * 16;
const COUNTS_AT: usize = 524_288;
const QUEUE_BYTES: usize = 524_416;
/// Bytes on either side of a destination, which must stay as they are.
const GUARD: usize = 64;

/// Its offset in the bounce buffer, its length, and its offset in the destination.
type Page = (u32, u32, u64);

fn noise(random: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

/// One receive, with what the destination should hold afterwards.
struct Receive {
    slice: Slice,
    into: Mirror,
    _inputs: [Mirror; 2],
}

impl Receive {
    fn new(stream: &Arc<OwnedStream>, head: u64, sizes: [usize; 2], pages: &[Page], count: u64) -> Self {
        let ([bounce_bytes, into_bytes], row) = (sizes, head as usize % 16);
        // Every other row holds rubbish.
        let (mut queue, random) = (vec![0xab; QUEUE_BYTES], &mut Rng::with_seed(head));
        for (place, (source, len, target)) in queue[row * ROW_BYTES..].chunks_mut(16).zip(pages) {
            place.copy_from_slice(
                &[&source.to_le_bytes()[..], &len.to_le_bytes(), &target.to_le_bytes()].concat(),
            );
        }
        queue[COUNTS_AT + row * 8..][..8].copy_from_slice(&count.to_le_bytes());
        let [queue, bounce, mut into] =
            [queue, noise(random, bounce_bytes), noise(random, into_bytes + 2 * GUARD)]
                .map(|bytes| Mirror::new(stream, bytes));

        for &(source, len, target) in pages.iter().filter(|_| count <= 2048) {
            let len = len as usize;
            let from = bounce.host.get(source as usize..).and_then(|rest| rest.get(..len));
            let place = into.host[GUARD..][..into_bytes].get_mut(target as usize..);
            if let (Some(from), Some(place)) = (from, place.and_then(|rest| rest.get_mut(..len))) {
                place.copy_from_slice(from);
            }
        }
        let slice = Slice {
            queue: queue.device.address(),
            head,
            bounce: bounce.device.address(),
            bounce_bytes: bounce_bytes as u64,
            into: into.device.address() + GUARD as u64,
            into_bytes: into_bytes as u64,
        };
        Self { slice, into, _inputs: [queue, bounce] }
    }

    /// Pages of these lengths, in any order, from anywhere in the bounce buffer.
    fn scattered(stream: &Arc<OwnedStream>, random: &mut Rng, head: u64, lens: &[u32]) -> Self {
        let (mut pages, mut end) = (Vec::new(), 0);
        for &len in lens {
            pages.push((random.u32(..=65536 - len), len, end));
            end += u64::from(len + random.u32(..2) * random.u32(..40));
        }
        random.shuffle(&mut pages);
        Self::new(stream, head, [65536, end as usize], &pages, pages.len() as u64)
    }
}

/// Unpacks all in one launch, and compares each destination and the word of refusal.
fn check(stream: &Arc<OwnedStream>, receives: &[Receive], refused: u64, case: &str) {
    let mut word = Mirror::new(stream, vec![0; 8]);
    let slices: Vec<_> = receives.iter().map(|receive| receive.slice).collect();
    // SAFETY: the comparisons wait for the stream, before anything is freed.
    unsafe { unpack(***stream, &slices, word.device.address()) }.unwrap();
    word.host = refused.to_le_bytes().into();
    word.compare(8, case);
    receives.iter().for_each(|receive| receive.into.compare(receive.into.host.len(), case));
}

#[test]
#[ignore = "needs a GPU; gpu/check.sh runs it"]
fn unpack_copies_at_every_pair_of_alignments() {
    let stream = stream();
    for len in [0, 1, 7, 15, 16, 17, 31, 255, 513, 4095, 4096, 9001] {
        let room = u64::from(len).next_multiple_of(16) + 32;
        let pages: Vec<_> =
            (0..256).map(|at| (at * 16 + at / 16, len, u64::from(at) * room + u64::from(at % 16))).collect();
        let receive = Receive::new(&stream, 1, [16384, 256 * room as usize], &pages, 256);
        check(&stream, &[receive], 0, &format!("pages of {len} bytes"));
    }
}

#[test]
#[ignore = "needs a GPU; gpu/check.sh runs it"]
fn unpack_follows_several_peers_past_the_wrap_of_their_queues() {
    let (stream, mut random) = (stream(), Rng::with_seed(3));
    for round in 1..=36 {
        let peers = if round == 36 { Slice::MOST as u64 } else { random.u64(1..=3) };
        let mut receive = |peer| {
            let (count, longest) =
                random.choice([(0, 1), (1, 4096), (37, 6000), (300, 4096), (2048, 90)]).unwrap();
            let lens: Vec<_> = (0..count).map(|_| random.u32(..=longest)).collect();
            Receive::scattered(&stream, &mut random, round + 5 * peer, &lens)
        };
        check(&stream, &(0..peers).map(&mut receive).collect::<Vec<_>>(), 0, &format!("round {round}"));
    }
    let full = Receive::scattered(&stream, &mut random, u64::MAX, &[2048; 2048]);
    check(&stream, &[full], 0, "a full slice");
}

#[test]
#[ignore = "needs a GPU; gpu/check.sh runs it"]
fn unpack_refuses_pages_outside_either_buffer() {
    let stream = stream();
    let good = || Receive::new(&stream, 2, [4096, 4096], &[(0, 4096, 0)], 1);
    let outside = [
        (4090, 7, 100),
        (u32::MAX, 2, 100),
        (1, u32::MAX, 100),
        (0, 7, 4090),
        (0, 0, 4097),
        (0, 16, u64::MAX - 7),
    ];
    for page in outside {
        let bad = Receive::new(&stream, 3, [4096, 4096], &[(5, 50, 0), page], 2);
        check(&stream, &[good(), bad], 2, &format!("{page:?}"));
    }
    for count in [2049, 1 << 32, u64::MAX] {
        let bad = Receive::new(&stream, 15, [4096, 4096], &[(5, 50, 0)], count);
        check(&stream, &[bad, good()], 1, &format!("{count} pages"));
    }
}

#[test]
#[ignore = "needs a GPU; gpu/check.sh runs it"]
fn unpack_fills_the_destination_after_a_failure() {
    let stream = stream();
    let mut receive = Receive::new(&stream, 2, [4096, 100_003], &[(0, 4096, 0)], 1);
    let (failed, filler) = (Mirror::new(&stream, vec![1; 8]), std::array::from_fn(|at| at as u8));
    // SAFETY: the comparison waits for the stream, before anything is freed.
    unsafe { unpack_unless(**stream, &[receive.slice], 0, failed.device.address(), filler) }.unwrap();
    receive.into.host[GUARD..][..100_003].iter_mut().enumerate().for_each(|(at, byte)| *byte = at as u8 % 16);
    receive.into.compare(receive.into.host.len(), "a failed call");
}

#[test]
#[ignore = "needs a GPU; gpu/check.sh runs it"]
fn the_driver_says_where_an_address_lies() {
    let memory = Mirror::new(&stream(), vec![0; 4096]);
    let inside = memory.device.address() + 100;
    assert!(placement::is_on_device(inside));
    assert!(!placement::is_on_device(memory.host.as_ptr() as u64));
    assert!(placement::Extent::around(inside).unwrap().range.contains(&(inside + 3995)));
    assert_eq!(placement::Extent::around(memory.host.as_ptr() as u64), None);
}
