//! The parts of a buffer in an uneven call.

use oxcl_schedule::Span;

use crate::{Error, Result};

/// Where each rank's part of a buffer lies, in elements.
///
/// A list of counts converts into parts that follow each other in rank order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Parts(pub(crate) Vec<Span>);

impl Parts {
    /// One `(offset, count)` for each rank. The parts of an output must not overlap.
    pub fn at(parts: impl IntoIterator<Item = (usize, usize)>) -> Self {
        Self(parts.into_iter().map(|(offset, len)| Span { offset, len }).collect())
    }

    /// Refuses parts that do not fit `ranks` ranks and a buffer of `count` elements.
    pub(crate) fn check(&self, name: &str, ranks: usize, count: usize) -> Result<()> {
        if self.0.len() != ranks {
            return Err(Error::invalid(format!(
                "the {name} has {} parts, but there are {ranks} ranks",
                self.0.len()
            )));
        }
        let outside =
            |(_, span): &(usize, &Span)| span.offset.checked_add(span.len).is_none_or(|end| end > count);
        match self.0.iter().enumerate().find(outside) {
            Some((rank, Span { offset, len })) => Err(Error::invalid(format!(
                "rank {rank}'s part ({len} elements at {offset}) ends outside the {name} of {count} elements"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn check_apart(&self) -> Result<()> {
        let filled =
            || self.0.iter().filter(|span| span.len > 0).map(|span| [span.offset, span.offset + span.len]);
        if filled().flatten().is_sorted() {
            return Ok(());
        }
        let mut sorted: Vec<_> = filled().collect();
        sorted.sort_unstable();
        match sorted.windows(2).find(|pair| pair[1][0] < pair[0][1]) {
            Some(pair) => {
                Err(Error::invalid(format!("two parts of the output overlap at element {}", pair[1][0])))
            }
            None => Ok(()),
        }
    }

    /// A hash of the counts, which stands for them in the call's signature.
    pub(crate) fn hash(&self) -> u64 {
        self.0.iter().fold(0, |hash, span| oxcl_core::mix(hash, span.len as u64))
    }
}

impl<C: AsRef<[usize]>> From<C> for Parts {
    fn from(counts: C) -> Self {
        let mut end = 0usize;
        let mut place = |count| {
            let offset = end;
            end = end.saturating_add(count);
            (offset, count)
        };
        Self::at(counts.as_ref().iter().map(|&count| place(count)))
    }
}
