//! Calls that progress together.

#![allow(unsafe_code)]

use smallvec::SmallVec;

use crate::call::{Request, Spec};
use crate::pending::Flight;
use crate::{Call, CallKind, Communicator, Error, Memory, RawBuffer, Result, Status};

trait Member {
    fn describe(&mut self) -> (&mut Spec, [RawBuffer; 2]);
}

impl<B> Member for Call<B> {
    fn describe(&mut self) -> (&mut Spec, [RawBuffer; 2]) {
        (&mut self.spec, (self.locate)(&mut self.buffers))
    }
}

fn is_collective(spec: &Spec) -> bool {
    !matches!(spec.kind, CallKind::Send | CallKind::Recv)
}

/// Calls that start together and may borrow their buffers, so that an exchange cannot deadlock.
///
/// Its collectives run in the order added. If any call is refused, none is made. Calls that go to NCCL
/// are one of its groups.
///
/// ```
/// use oxcl::{Call, Communicator};
///
/// let comm = Communicator::from_env()?;
/// let (rank, ranks) = (comm.rank(), comm.world_size());
/// let (ours, mut theirs) = (vec![rank as u32; 100_000], vec![0u32; 100_000]);
/// let mut group = comm.group();
/// group.add(Call::send(&ours, (rank + 1) % ranks, 0));
/// group.add(Call::recv(&mut theirs, (rank + ranks - 1) % ranks, 0));
/// group.run()?;
/// # Ok::<(), oxcl::Error>(())
/// ```
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    comm: &'a Communicator,
    calls: Vec<Box<dyn Member + 'a>>,
}

/// Waits for its calls even while unwinding, since they use borrowed buffers.
struct InFlight(Vec<Flight>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.iter().for_each(|flight| _ = flight.wait());
    }
}

impl Communicator {
    /// An empty group of calls.
    pub fn group(&self) -> Group<'_> {
        Group { comm: self, calls: Vec::new() }
    }
}

impl<'a> Group<'a> {
    /// Adds a call.
    pub fn add<B: 'a>(&mut self, call: Call<B>) {
        self.calls.push(Box::new(call));
    }

    /// Starts all calls and waits for all. Returns their statuses in order, or the first error.
    pub fn run(mut self) -> Result<Vec<Status>> {
        match self.is_exchange() {
            true => self.exchange(),
            false => self.make(true),
        }
    }

    /// As [`Group::run`], but the calls that take a place in a stream are only queued there: collectives of
    /// device memory, and [queued](Call::queued) sends and receives.
    pub fn queue(mut self) -> Result<()> {
        if self.is_exchange() { self.exchange() } else { self.make(false) }.map(drop)
    }

    /// Whether all its calls are sends and receives of host memory.
    fn is_exchange(&mut self) -> bool {
        let mut described = self.calls.iter_mut().map(|call| call.describe());
        described.all(|(spec, [buffer, _])| !is_collective(spec) && buffer.memory == Memory::Host)
    }

    /// Runs such calls on this thread.
    fn exchange(mut self) -> Result<Vec<Status>> {
        let dispatcher = &self.comm.dispatcher;
        let mut transfers = SmallVec::<[_; 8]>::new();
        for (spec, buffers) in self.calls.iter_mut().map(|call| call.describe()) {
            match dispatcher.plain_transfer(spec, &buffers) {
                Some(transfer) => transfers.push(transfer),
                None => transfers.extend(dispatcher.as_transfer(&dispatcher.admit(spec, buffers)?)),
            }
        }
        let _event = dispatcher.context.profile_group();
        let mut statuses = vec![Status::default(); transfers.len()];
        // SAFETY: `self` holds the buffers until this returns.
        unsafe { dispatcher.transfers()?.run(&transfers, &mut statuses) }.map(|()| statuses)
    }

    fn make(mut self, waits_for_the_device: bool) -> Result<Vec<Status>> {
        let dispatcher = &self.comm.dispatcher;
        let mut described: Vec<_> = self.calls.iter_mut().map(|call| call.describe()).collect();
        let grouped = described.iter().filter(|(spec, _)| is_collective(spec)).count() as u32;
        described.iter_mut().for_each(|(spec, _)| spec.options.grouped = grouped);
        let requests: Vec<_> = described
            .iter()
            .map(|(spec, buffers)| dispatcher.admit(spec, *buffers))
            .collect::<Result<_>>()?;
        let _event = dispatcher.context.profile_group();
        let first_in_stream = requests.iter().find(|request| request.is_in_stream());
        let is_captured = first_in_stream.is_some_and(Request::is_captured);
        if requests.iter().any(|request| request.is_in_stream() && request.is_captured() != is_captured) {
            return Err(Error::invalid(
                "some of the group's streams are capturing a CUDA graph, and others are not",
            ));
        }
        // Calls in a stream share one turn, and the other collectives must keep their places among them.
        let shares_the_turn = |request: &Request<'_>| {
            request.is_in_stream() || first_in_stream.is_some() && !request.is_transfer()
        };
        let together: Vec<_> = requests.iter().filter(|request| shares_the_turn(request)).collect();
        // Declared first, so that it waits only after the turn has ended.
        let mut flights = InFlight(Vec::new());
        let mut turn = first_in_stream.map(|first| dispatcher.turn(&first.spec.options));
        if let Some(turn) = &mut turn {
            together.iter().try_for_each(|request| turn.vet(request, None))?;
        }

        // Sends and receives go first, because a device collective holds up what follows it on its stream.
        let mut apart: Vec<_> = (0..requests.len()).filter(|&at| !shares_the_turn(&requests[at])).collect();
        apart.sort_by_key(|&at| !requests[at].is_transfer());
        for request in apart.iter().map(|&at| &requests[at]) {
            // SAFETY: `self` holds the buffers until after `flights` has been dropped, which waits for them.
            let start = |done| unsafe { dispatcher.start(request, None, done) };
            flights.0.push(Flight::new(dispatcher, request.spec.options, start));
        }
        if let Some(mut turn) = turn {
            // SAFETY: `self` holds the buffers until this returns, and device buffers until their stream is done.
            unsafe { turn.run_together(&together) }?;
            let last = turn.runners.devices.last().filter(|_| waits_for_the_device && !is_captured);
            let patience = turn.patience;
            drop(turn);
            last.map_or(Ok(()), |last| last.wait(patience))?;
        }
        let mut statuses: Vec<_> = requests.iter().map(Request::status).collect();
        for (at, flight) in apart.into_iter().zip(&flights.0) {
            statuses[at] = flight.wait()?;
        }
        Ok(statuses)
    }
}

impl std::fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Group").field("calls", &self.calls.len()).finish_non_exhaustive()
    }
}
