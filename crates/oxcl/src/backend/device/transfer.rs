//! Sends and receives of device memory, by way of a copy on the host.
//!
//! The copy holds the whole message, so that it matches any receive or send, on the host or on a GPU.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use oxcl_core::lock;
use oxcl_cuda::{OwnedStream, Stream};
use oxcl_engine::Completion;
use oxcl_engine::p2p::{Direction, PointToPoint, Transfer};

use crate::{Error, Result};

/// Waits for the transfer of the copy, and then finishes that of the device buffer.
struct Relay {
    copy: Mutex<Vec<u8>>,
    /// For a receive, where the copy goes. The stream is not the caller's, which may be waiting for a peer by then.
    target: Option<(OwnedStream, u64)>,
    inner: Arc<Completion>,
    done: Arc<Completion>,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        let Some(outcome) = self.inner.poll(None) else { return };
        let copy = std::mem::take(&mut *lock(&self.copy));
        let store = |(stream, address): &(OwnedStream, u64)| {
            // SAFETY: the buffer has the copy's length, and is ours until `done` finishes.
            unsafe { stream.copy_now(*address, copy.as_ptr() as u64, copy.len()) }
        };
        self.done
            .finish(outcome.and_then(|status| self.target.as_ref().map_or(Ok(()), store).map(|()| status)));
    }
}

/// Waits for `stream`, then starts the transfer, which finishes `done`. After an error, it has not begun.
///
/// # Safety
/// As for [`Devices::transfer`](super::Devices::transfer).
pub(super) unsafe fn start(
    transfers: &PointToPoint,
    transfer: Transfer,
    stream: Stream,
    done: Arc<Completion>,
) -> Result<()> {
    let (address, bytes, mut copy) =
        (transfer.data as u64, transfer.count * transfer.dtype.size(), Vec::new());
    copy.try_reserve_exact(bytes).map_err(|_| Error::out_of_memory("the host's copy of a message", bytes))?;
    copy.resize(bytes, 0);
    let data = copy.as_mut_ptr();
    let target = match transfer.direction {
        // SAFETY: both hold `bytes` bytes.
        Direction::To(_) => unsafe { stream.copy_now(data as u64, address, bytes) }.map(|()| None)?,
        Direction::From(_) => {
            stream.synchronize().and_then(|()| Ok(Some((OwnedStream::new(stream.device())?, address))))?
        }
    };
    let inner = Completion::new();
    // The completion holds the relay, and with it the copy, until it finishes.
    inner.poll(Some(&Waker::from(Arc::new(Relay {
        copy: Mutex::new(copy),
        target,
        inner: inner.clone(),
        done,
    }))));
    // SAFETY: nothing else touches the copy until then.
    unsafe { transfers.start(Transfer { data, ..transfer }, inner) };
    Ok(())
}
