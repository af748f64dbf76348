//! Calls as JSON Lines.

use std::io::{self, Write};

use serde::Serialize;

use crate::dump::{self, Call, CallState, Id, Shape};

/// How far a communicator's collectives, and its sends and receives, have been streamed.
pub type Cursor = [u64; 2];

/// Calls of one communicator.
pub struct Batch {
    /// The communicator.
    pub id: Id,
    /// Its name.
    pub name: String,
    /// This rank there.
    pub rank: usize,
    /// The calls.
    pub calls: Vec<Call>,
    /// How many before them have left the ring unread.
    pub lost: u64,
}

#[derive(Serialize)]
struct Line<'a, T> {
    version: u32,
    communicator: Id,
    name: &'a str,
    rank: usize,
    #[serde(flatten)]
    rest: T,
}

#[derive(Serialize)]
struct Lost {
    lost: u64,
}

#[derive(Serialize)]
struct Ended<'a> {
    seq: u64,
    #[serde(flatten)]
    shape: &'a Shape,
    state: CallState,
    enqueued: u64,
    started: Option<u64>,
    ended: Option<u64>,
    gpu_ns: Option<u64>,
    step: Option<u64>,
    awaited: Option<usize>,
    awaited_ns: u64,
}

impl Batch {
    fn line(&self, into: &mut Vec<u8>, rest: impl Serialize) -> io::Result<()> {
        let Self { id, ref name, rank, .. } = *self;
        serde_json::to_writer(
            &mut *into,
            &Line { version: dump::VERSION, communicator: id, name, rank, rest },
        )?;
        writeln!(into)
    }

    pub(crate) fn write(&self, into: &mut Vec<u8>) -> io::Result<()> {
        if self.lost > 0 {
            self.line(into, Lost { lost: self.lost })?;
        }
        self.calls.iter().try_for_each(|call| {
            let Call { ref shape, seq, state, enqueued, started, ended, gpu_ns, step, awaited, awaited_ns } =
                *call;
            self.line(
                into,
                Ended { seq, shape, state, enqueued, started, ended, gpu_ns, step, awaited, awaited_ns },
            )
        })
    }
}
