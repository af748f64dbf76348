//! What can go wrong, as fields that a program can match on and as words that name the culprit.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::Signature;

/// The result of anything in oxcl that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed.
///
/// Only [`Error::Fault`] ends a communicator. After the others, no buffer has changed.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument was refused.
    #[error("invalid argument: {message}")]
    InvalidArgument {
        /// What was wrong with it.
        message: String,
    },
    /// A variable or hint was refused.
    #[error("{name}={value:?}: {problem}")]
    Setting {
        /// The variable or hint.
        name: String,
        /// Its value.
        value: String,
        /// What was expected instead.
        problem: String,
    },
    /// A backend, or a library that it needs, cannot be used here.
    #[error("{what} is not available: {reason}")]
    Unavailable {
        /// The backend or library.
        what: String,
        /// Why not.
        reason: String,
    },
    /// The ranks could not form a communicator.
    #[error("start-up failed: {message}")]
    Startup {
        /// What went wrong.
        message: String,
        /// The ranks at fault, where they are known.
        ranks: Vec<usize>,
    },
    /// The key-value store failed or refused a request.
    #[error("store: {message}")]
    Store {
        /// What went wrong.
        message: String,
        /// Whether a wait ran out, which leaves the store usable.
        timed_out: bool,
    },
    /// The operating system or the CUDA driver refused something.
    #[error("{message}")]
    System {
        /// What was tried, the answer, and the limit that was hit, if one was.
        message: String,
    },
    /// A call failed between ranks. The communicator fails every later call with the same cause.
    #[error("{0}")]
    Fault(Arc<Fault>),
}

/// The message itself, since this is what `unwrap` and a `main` that returns an error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// An [`Error::InvalidArgument`].
    #[doc(hidden)]
    #[cold]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::InvalidArgument { message: message.into() }
    }

    /// An [`Error::System`] for an attempt to do `what`, naming the limit behind it if there is one.
    #[doc(hidden)]
    pub fn system(what: impl fmt::Display, error: &io::Error) -> Self {
        let limit = match error.raw_os_error() {
            // Windows has other codes, and no such limits.
            _ if !cfg!(unix) => "",
            Some(libc::EMFILE) => "; raise the limit on open files (ulimit -n)",
            Some(libc::ENFILE) => "; raise the system's limit on open files (fs.file-max)",
            Some(libc::ENOMEM) => "; raise the limit on memory (ulimit -v, or the cgroup's)",
            Some(libc::EAGAIN) => "; raise the limit on threads or memory (ulimit -u, ulimit -v)",
            Some(libc::EFBIG) => "; raise the limit on file size (ulimit -f)",
            _ => "",
        };
        Self::System { message: format!("cannot {what}: {error}{limit}") }
    }

    /// An [`Error::System`] for an allocation that failed.
    #[doc(hidden)]
    pub fn out_of_memory(what: &str, bytes: usize) -> Self {
        let error = match cfg!(unix) {
            true => io::Error::from_raw_os_error(libc::ENOMEM),
            false => io::ErrorKind::OutOfMemory.into(),
        };
        Self::system(format!("allocate {bytes} bytes for {what}"), &error)
    }

    /// What ended the communicator, if this is a failure between ranks.
    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::Fault(fault) => Some(&fault.cause),
            _ => None,
        }
    }
}

/// A failure between ranks, as one rank reports it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// The rank that reports it.
    pub rank: usize,
    /// The call that failed on this rank, if one was under way.
    pub call: Option<Signature>,
    /// Who is at fault, and how.
    pub cause: Cause,
    /// The training context when the call failed, if the program set one.
    pub context: Option<String>,
}

impl Fault {
    /// A fault with no training context.
    #[doc(hidden)]
    pub fn new(rank: usize, call: Option<Signature>, cause: Cause) -> Self {
        Self { rank, call, cause, context: None }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.call {
            Some(call) => write!(f, "{call} failed: {}", self.cause)?,
            None => write!(f, "the communicator failed: {}", self.cause)?,
        }
        match &self.context {
            Some(context) => write!(f, " [seen by rank {}; {context}]", self.rank),
            None => write!(f, " [seen by rank {}]", self.rank),
        }
    }
}

/// The ranks that made one and the same call, in a [`Cause::Mismatch`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Side {
    /// The ranks, in order.
    pub ranks: Vec<usize>,
    /// Their call.
    pub call: Signature,
}

impl Side {
    /// The side of `ranks`.
    #[doc(hidden)]
    pub fn new(ranks: Vec<usize>, call: Signature) -> Self {
        Self { ranks, call }
    }
}

/// Who is at fault for a failure between ranks, and how.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Cause {
    /// Their processes ended without closing the communicator.
    Dead {
        /// The dead ranks.
        ranks: Vec<usize>,
    },
    /// They gave no sign of life: they are frozen, or cut off.
    Silent {
        /// The silent ranks.
        ranks: Vec<usize>,
        /// For how long.
        waited: Duration,
    },
    /// They are alive, but did not do their part of the call before its timeout.
    Late {
        /// The late ranks.
        ranks: Vec<usize>,
        /// The timeout.
        waited: Duration,
    },
    /// The ranks are in different calls.
    Mismatch {
        /// Who is in which call, largest side first.
        sides: Vec<Side>,
    },
    /// A rank closed the communicator without making the call.
    Closed {
        /// That rank.
        rank: usize,
    },
    /// A rank aborted the communicator.
    Aborted {
        /// That rank.
        rank: usize,
        /// The reason that it gave.
        reason: String,
    },
    /// A rank could not go on: a limit, a driver or library error, or a malformed message.
    Broken {
        /// That rank.
        rank: usize,
        /// What happened there.
        message: String,
    },
}

impl Cause {
    /// A mismatch between two ranks.
    #[doc(hidden)]
    pub fn mismatch(pair: [(usize, Signature); 2]) -> Self {
        Self::Mismatch { sides: pair.map(|(rank, call)| Side { ranks: vec![rank], call }).into() }
    }

    /// A [`Cause::Broken`].
    #[doc(hidden)]
    pub fn broken(rank: usize, message: impl fmt::Display) -> Self {
        Self::Broken { rank, message: message.to_string() }
    }

    /// The ranks at fault. In a mismatch, those outside the majority; with no majority, all.
    pub fn ranks(&self) -> Vec<usize> {
        match self {
            Self::Dead { ranks } | Self::Silent { ranks, .. } | Self::Late { ranks, .. } => ranks.clone(),
            Self::Closed { rank } | Self::Aborted { rank, .. } | Self::Broken { rank, .. } => vec![*rank],
            Self::Mismatch { sides } => {
                let odd = sides.iter().skip(usize::from(has_majority(sides)));
                let mut ranks: Vec<_> = odd.flat_map(|side| side.ranks.iter().copied()).collect();
                ranks.sort_unstable();
                ranks
            }
        }
    }
}

fn has_majority(sides: &[Side]) -> bool {
    let all: usize = sides.iter().map(|side| side.ranks.len()).sum();
    sides.first().is_some_and(|first| 2 * first.ranks.len() > all)
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let are =
            |ranks: &[usize]| format!("{} {}", Ranks(ranks), if ranks.len() == 1 { "is" } else { "are" });
        match self {
            Self::Dead { ranks } => write!(f, "{} dead", are(ranks)),
            Self::Silent { ranks, waited } => {
                write!(f, "{} silent (frozen or cut off): no sign of life for {waited:.1?}", are(ranks))
            }
            Self::Late { ranks, waited } => write!(f, "{} alive but late: waited {waited:.1?}", are(ranks)),
            Self::Closed { rank } => {
                write!(f, "rank {rank} closed the communicator without making this call")
            }
            Self::Aborted { rank, reason } => write!(f, "rank {rank} aborted: {reason}"),
            Self::Broken { rank, message } => write!(f, "rank {rank} cannot go on: {message}"),
            Self::Mismatch { sides } => {
                if has_majority(sides) {
                    write!(f, "{} in a different call", are(&self.ranks()))?;
                } else {
                    write!(f, "the ranks are in different calls")?;
                }
                let mut calls: Vec<_> = sides.iter().map(|side| side.call.to_string()).collect();
                // Calls that read alike differ in how they are run, so say that too.
                if (1..calls.len()).any(|at| calls[..at].contains(&calls[at])) {
                    calls = sides.iter().map(|side| format!("{:#}", side.call)).collect();
                }
                for (at, (side, call)) in sides.iter().zip(calls).enumerate() {
                    write!(f, "{} {} called {call}", if at == 0 { ":" } else { ";" }, Ranks(&side.ranks))?;
                }
                Ok(())
            }
        }
    }
}

/// Sorted ranks in words: `rank 2`, or `ranks 0-3, 5, 6`.
#[derive(Debug)]
pub struct Ranks<'a>(pub &'a [usize]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Short lists are spelt out, so that a search for one rank's number finds it.
        let fold = self.0.len() > 16;
        let runs = self.0.chunk_by(|a, b| fold && a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        write!(
            f,
            "{} {}",
            if self.0.len() == 1 { "rank" } else { "ranks" },
            runs.collect::<Vec<_>>().join(", ")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Algorithm, CallKind, DataType};

    fn side(ranks: &[usize], count: u64) -> Side {
        Side { ranks: ranks.to_vec(), call: Signature::new(CallKind::AllGather, DataType::F32, count) }
    }

    #[test]
    fn a_mismatch_blames_the_minority() {
        let cause = Cause::Mismatch { sides: vec![side(&[0, 1, 3], 1000), side(&[2], 1002)] };
        assert_eq!(cause.ranks(), [2]);
        assert_eq!(
            cause.to_string(),
            "rank 2 is in a different call: ranks 0, 1, 3 called all-gather #0 (1000 x f32); \
             rank 2 called all-gather #0 (1002 x f32)"
        );
    }

    #[test]
    fn a_tie_names_every_side_and_what_differs() {
        let mut ring = side(&[0], 4);
        ring.call.algorithm = Some(Algorithm::Ring);
        let cause = Cause::Mismatch { sides: vec![side(&[1], 4), ring] };
        assert_eq!(cause.ranks(), [0, 1]);
        assert!(
            cause.to_string().ends_with("rank 0 called all-gather #0 (4 x f32, by native, ring, simple)")
        );
    }

    #[test]
    fn long_lists_of_ranks_fold() {
        let ranks: Vec<_> = (0..100).filter(|&rank| rank != 40 && rank != 98).collect();
        assert_eq!(Ranks(&ranks).to_string(), "ranks 0-39, 41-97, 99");
    }
}
