//! The parts of a buffer in an uneven call.

use std::cell::RefCell;

use oxcl_schedule::Span;
use smallvec::SmallVec;

use crate::{Error, Result};

/// Enough lists for a call's two, and a sorted copy.
const MOST_SPARE: usize = 3;

thread_local! {
    /// Empty lists that earlier calls have left.
    static SPARE: RefCell<SmallVec<[Vec<Span>; MOST_SPARE]>> = RefCell::default();
}

/// Where each rank's part of a buffer lies, in elements.
///
/// A list of counts converts into parts that follow each other in rank order.
///
/// ```
/// use oxcl::{Call, Communicator};
///
/// // Rank r gives r + 1 elements.
/// let comm = Communicator::from_env()?;
/// let counts: Vec<usize> = (1..=comm.world_size()).collect();
/// let mut all = vec![0u8; counts.iter().sum()];
/// comm.run(Call::all_gather_v(vec![9u8; counts[comm.rank()]], &mut all, &counts))?;
/// assert!(all.iter().all(|&each| each == 9));
/// # Ok::<(), oxcl::Error>(())
/// ```
#[derive(Debug, PartialEq, Eq)]
pub struct Parts(pub(crate) Vec<Span>);

impl Parts {
    /// One `(offset, count)` for each rank. The parts of an output must not overlap.
    pub fn at(parts: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut spans = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_default();
        spans.extend(parts.into_iter().map(|(offset, len)| Span { offset, len }));
        Self(spans)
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
        match self.sorted().0.windows(2).find(|pair| pair[1].offset < pair[0].offset + pair[0].len) {
            Some(pair) => {
                Err(Error::invalid(format!("two parts of the output overlap at element {}", pair[1].offset)))
            }
            None => Ok(()),
        }
    }

    /// The parts that are not empty, by offset.
    pub(crate) fn sorted(&self) -> Self {
        let mut copy = self.clone();
        copy.0.retain(|span| span.len > 0);
        copy.0.sort_unstable_by_key(|span| span.offset);
        copy
    }

    /// A hash of the counts, which stands for them in the call's signature.
    pub(crate) fn hash(&self) -> u64 {
        self.0.iter().fold(0, |hash, span| oxcl_core::mix(hash, span.len as u64))
    }
}

impl Clone for Parts {
    fn clone(&self) -> Self {
        Self::at(self.0.iter().map(|span| (span.offset, span.len)))
    }
}

/// Leaves the list to this thread's next call, which then allocates none.
impl Drop for Parts {
    fn drop(&mut self) {
        self.0.clear();
        _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < MOST_SPARE {
                spare.push(std::mem::take(&mut self.0));
            }
        });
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
