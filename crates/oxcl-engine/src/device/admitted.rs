//! A caller's stream, with what a call has to know of it.

use oxcl_core::{Error, Result};
use oxcl_cuda::{Event, Stream};

/// A stream that calls can be queued on, or recorded from.
#[derive(Debug, Clone, Copy)]
pub struct Admitted {
    /// The stream.
    pub stream: Stream,
    /// The number that no other stream has had; `None` while it captures a CUDA graph.
    pub(super) id: Option<u64>,
}

impl Admitted {
    /// Refuses a stream of another context. It changes nothing.
    #[inline]
    pub fn new(stream: Stream) -> Result<Self> {
        let current = stream.device().enter()?;
        let id = if stream.is_capturing(&current)? { None } else { Some(stream.id(&current)?) };
        Ok(Self { stream, id })
    }

    /// Whether work queued now goes into a CUDA graph.
    #[inline]
    pub fn is_captured(&self) -> bool {
        self.id.is_none()
    }

    /// The error for a call on a captured stream that oxcl would have to run itself.
    pub fn capture_refusal() -> Error {
        Error::invalid(
            "the stream is capturing a CUDA graph, and this call cannot be captured: only calls that go to \
             NCCL can, once it has been set up",
        )
    }

    /// Adds this stream to `streams`, unless it is there.
    #[inline]
    pub fn join(self, streams: &mut Vec<Self>) {
        if streams.iter().all(|known| known.stream.raw() != self.stream.raw()) {
            streams.push(self);
        }
    }

    /// Makes what `body` queues on this stream come after the work that `others` have, and before what they get.
    pub fn standing_for<T>(&self, others: &[Self], body: impl FnOnce() -> T) -> Result<T> {
        others.iter().try_for_each(|other| Event::after(other.stream)?.precede(self.stream))?;
        let value = body();
        if !others.is_empty() {
            let end = Event::after(self.stream)?;
            others.iter().try_for_each(|other| end.precede(other.stream))?;
        }
        Ok(value)
    }
}
