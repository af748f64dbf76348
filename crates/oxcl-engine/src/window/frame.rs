//! The messages on a window's links. Each link has one origin and one target, which serves it in order.

use oxcl_transport::Header;

use super::Signal;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Frame {
    /// The payload goes to this offset.
    Put {
        offset: usize,
    },
    Signal(Signal),
    /// Asks for [`Frame::Data`], in as many pieces as it takes.
    Get {
        offset: usize,
        bytes: usize,
    },
    Data,
    /// The target sends it back.
    Flush,
    /// From either end: it has dropped the window. From an origin, also that its communicator is gone.
    Goodbye,
}

impl Frame {
    pub fn encode(self) -> Header {
        match self {
            Self::Put { offset } => [0, offset as u64, 0],
            Self::Signal(Signal::Count) => [1, 0, 0],
            Self::Signal(Signal::Store { slot, value }) => [2, slot as u64, value],
            Self::Get { offset, bytes } => [3, offset as u64, bytes as u64],
            Self::Data => [4, 0, 0],
            Self::Flush => [5, 0, 0],
            Self::Goodbye => [6, 0, 0],
        }
    }

    pub fn decode([kind, place, value]: Header) -> Option<Self> {
        let place = usize::try_from(place).ok()?;
        Some(match kind {
            0 => Self::Put { offset: place },
            1 => Self::Signal(Signal::Count),
            2 => Self::Signal(Signal::Store { slot: place, value }),
            3 => Self::Get { offset: place, bytes: value.try_into().ok()? },
            4 => Self::Data,
            5 => Self::Flush,
            6 => Self::Goodbye,
            _ => return None,
        })
    }
}
