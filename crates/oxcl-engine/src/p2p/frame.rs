//! The messages that carry sends.
//!
//! A small send is one [`Kind::Whole`]. A large one is an [`Kind::Offer`], which waits among the unmatched
//! messages at no cost; the matching receive answers [`Kind::Accept`], and only then do its chunks follow.
//! If both frames say so, a [`Carrier`](super::Carrier) moves the bytes instead.

use oxcl_core::DataType;
use oxcl_transport::Header;

use super::Transfer;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Whole,
    Offer,
    Accept,
    Chunk,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Frame {
    pub kind: Kind,
    /// The send's number among those from its rank to its peer.
    pub seq: u64,
    pub count: u64,
    pub dtype: DataType,
    pub tag: u32,
    /// Whether its sender would have the carrier move the bytes.
    pub carried: bool,
    /// Whether its sender can move the bytes [directly](super::direct).
    pub direct: bool,
}

impl Frame {
    /// A frame of the pair's send number `seq`, whose bytes go in the link's own messages.
    #[inline]
    pub fn new(kind: Kind, &Transfer { count, dtype, tag, .. }: &Transfer, seq: u64) -> Self {
        Self { kind, seq, count: count as u64, dtype, tag, carried: false, direct: false }
    }

    #[inline]
    pub fn encode(&self) -> Header {
        let routes = u64::from(self.direct) << 17 | u64::from(self.carried) << 16;
        let small = routes | (self.dtype as u64) << 8 | self.kind as u64;
        [self.seq, self.count, u64::from(self.tag) << 32 | small]
    }

    pub fn decode([seq, count, fields]: Header) -> Option<Self> {
        let kind = *[Kind::Whole, Kind::Offer, Kind::Accept, Kind::Chunk].get(fields as u8 as usize)?;
        let dtype = *DataType::ALL.get(fields as u16 as usize >> 8)?;
        let [carried, direct] = [16, 17].map(|bit| fields >> bit & 1 == 1);
        Some(Self { kind, seq, count, dtype, tag: (fields >> 32) as u32, carried, direct })
    }
}
