//! Calls that progress together.

#![allow(unsafe_code)]

use crate::call::Spec;
use crate::pending::Flight;
use crate::{Call, CallKind, Communicator, RawBuffer, Result, Status};

trait Member {
    fn describe(&mut self) -> (&mut Spec, [RawBuffer; 2]);
}

impl<B> Member for Call<B> {
    fn describe(&mut self) -> (&mut Spec, [RawBuffer; 2]) {
        (&mut self.spec, (self.locate)(&mut self.buffers))
    }
}

/// Calls that start together and may borrow their buffers, so that an exchange cannot deadlock.
///
/// Its collectives run in the order added. If any call is refused, none is made.
///
/// ```
/// use oxcl::{Call, CallKind, Communicator};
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
        let dispatcher = &self.comm.dispatcher;
        let mut described: Vec<_> = self.calls.iter_mut().map(|call| call.describe()).collect();
        let is_collective = |spec: &Spec| !matches!(spec.kind, CallKind::Send | CallKind::Recv);
        let grouped = described.iter().filter(|(spec, _)| is_collective(spec)).count() as u32;
        described.iter_mut().for_each(|(spec, _)| spec.options.grouped = grouped);
        let requests: Vec<_> = described
            .iter()
            .map(|(spec, buffers)| dispatcher.check(spec, *buffers))
            .collect::<Result<_>>()?;
        // SAFETY: `self` holds the buffers until this returns.
        if let Some(outcome) = unsafe { dispatcher.run_transfers(&requests) } {
            return outcome;
        }
        let mut flights = InFlight(Vec::with_capacity(requests.len()));
        // Sends and receives go first, because a device collective holds up what follows it on its stream.
        let mut order: Vec<_> = (0..requests.len()).collect();
        order.sort_by_key(|&at| !matches!(requests[at].spec.kind, CallKind::Send | CallKind::Recv));
        for request in order.iter().map(|&at| &requests[at]) {
            // SAFETY: `self` holds the buffers until after `flights` has been dropped, which waits for them.
            let start = |done| unsafe { dispatcher.start(request, None, done) };
            flights.0.push(Flight::new(dispatcher, request.spec.options, start));
        }
        let mut statuses = vec![Status::default(); order.len()];
        for (at, flight) in order.into_iter().zip(&flights.0) {
            statuses[at] = flight.wait()?;
        }
        Ok(statuses)
    }
}
