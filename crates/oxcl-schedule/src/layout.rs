//! Where the blocks of a schedule lie in a caller's buffer.

/// A run of elements in a buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// Its first element.
    pub offset: usize,
    /// How many elements.
    pub len: usize,
}

/// How one buffer is cut into blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout<'a> {
    /// `count` elements, in blocks of `each`. The last blocks may be short or empty.
    Cut {
        /// Elements in the buffer.
        count: usize,
        /// Elements in a full block.
        each: usize,
    },
    /// The buffer holds just this rank's block. Every block has this many elements.
    Own(usize),
    /// Blocks of any length, anywhere.
    Listed(&'a [Span]),
    /// The buffer holds just this rank's block. The blocks have the lengths listed.
    OwnOfListed(&'a [Span]),
}

impl Layout<'_> {
    /// `count` elements in `blocks` nearly equal blocks.
    #[inline]
    pub fn split(count: usize, blocks: u32) -> Self {
        // Blocks start on multiples of 16 elements, so that they stay aligned for vector loads.
        let each = if blocks == 1 { count } else { count.div_ceil(blocks as usize).next_multiple_of(16) };
        Self::Cut { count, each }
    }

    /// Where `block` lies.
    #[inline]
    pub fn span(&self, block: u32) -> Span {
        match *self {
            Self::Cut { count, each } => {
                let offset = each.saturating_mul(block as usize).min(count);
                Span { offset, len: each.min(count - offset) }
            }
            Self::Own(len) => Span { offset: 0, len },
            Self::Listed(spans) => spans[block as usize],
            Self::OwnOfListed(spans) => Span { offset: 0, len: spans[block as usize].len },
        }
    }

    /// The length of the longest block.
    #[inline]
    pub fn longest(&self) -> usize {
        match *self {
            Self::Cut { count, each } => each.min(count),
            Self::Own(len) => len,
            Self::Listed(spans) | Self::OwnOfListed(spans) => {
                spans.iter().map(|span| span.len).max().unwrap_or(0)
            }
        }
    }
}
