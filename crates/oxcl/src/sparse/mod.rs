//! The sparse all-reduce: its public calls, and the steps that they take.
//!
//! The ranks agree on the union of what they hold, each packs its blocks into that union, and an ordinary
//! all-reduce sums it. An element's bits do not depend on its offset, so they are those of the dense call.

#![allow(unsafe_code)]

mod agree;
mod blocks;
mod device;
mod host;
mod request;
mod rows;

use std::borrow::BorrowMut;
use std::time::Duration;

use self::request::{Arguments, Output, SparseRequest};
pub use self::rows::Rows;
use crate::call::Options;
use crate::pending::{Flight, Parked};
use crate::turn::Turn;
use crate::{Algorithm, Backend, Buffer, BufferMut, Communicator, Pending, Result};

/// A sum over all ranks, to which each gives only some blocks. It owns or borrows its buffers `B`.
///
/// Ranks may hold different blocks, different numbers of them, or none. Blocks of one rank that overlap are
/// added in the order given. The values may have any type but the 8-bit floats, and their places are `i64`.
///
/// With values in device memory, the places may be there or on the host, and the call waits for the stream.
///
/// ```
/// use oxcl::{Communicator, Rows, SparseCall};
///
/// let comm = Communicator::from_env()?;
/// let call = SparseCall::all_reduce_rows(vec![1f32, 2.0, 3.0, 4.0], vec![900i64, 7], 2, Rows::default());
/// let ((_, _, sum), outcome) = comm.start_sparse(call).wait();
/// outcome?;
/// assert_eq!(sum.indices(), [7, 900]);
/// assert_eq!(sum.values::<f32>()?[0], 3.0 * comm.world_size() as f32);
/// # Ok::<(), oxcl::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a call does nothing until it is run or started"]
pub struct SparseCall<B> {
    buffers: B,
    locate: fn(&mut B) -> Arguments,
    /// Elements per block or row.
    length: usize,
    options: Options,
}

impl<V: Buffer, X: Buffer, O: BufferMut> SparseCall<(V, X, O)> {
    /// Writes the sum of all ranks' blocks to every rank's `output`, and zero where no rank has a block.
    ///
    /// `values` holds one block of `block_length` elements for each of the `offsets`, which say at which element
    /// of the output it starts. It must be apart from the output, and no longer.
    pub fn all_reduce(values: V, offsets: X, block_length: usize, output: O) -> Self {
        Self {
            buffers: (values, offsets, output),
            locate: |(values, offsets, output)| {
                // SAFETY: whoever locates a call's buffers holds them until the call has finished.
                unsafe { (values.raw(), offsets.raw(), Output::Dense(output.raw_mut())) }
            },
            length: block_length,
            options: Options::default(),
        }
    }
}

impl<V: Buffer, X: Buffer, S: BorrowMut<Rows>> SparseCall<(V, X, S)> {
    /// Replaces `sum` on every rank with the rows that any rank holds, each summed over all ranks.
    ///
    /// `values` holds one row for each of the `indices`, which may repeat and must not be negative. All ranks
    /// give the same `row_length`. Time and memory depend on the rows held, not on how large the indices are.
    pub fn all_reduce_rows(values: V, indices: X, row_length: usize, sum: S) -> Self {
        Self {
            buffers: (values, indices, sum),
            locate: |(values, indices, sum)| {
                // SAFETY: whoever locates a call's buffers holds them until the call has finished.
                unsafe { (values.raw(), indices.raw(), Output::Rows(sum.borrow_mut().into())) }
            },
            length: row_length,
            options: Options::default(),
        }
    }
}

impl<B> SparseCall<B> {
    /// As [`Call::timeout`](crate::Call::timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// As [`Call::interrupt`](crate::Call::interrupt).
    pub fn interrupt(mut self, interrupted: fn() -> bool) -> Self {
        self.options.interrupt = Some(interrupted);
        self
    }

    /// The backend that sums the values. All ranks must give the same.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.options.backend = Some(backend);
        self
    }

    /// The all-reduce algorithm that sums the values. All ranks must give the same.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.options.algorithm = Some(algorithm);
        self
    }
}

impl Communicator {
    /// Makes `call` on this thread.
    pub fn run_sparse<B>(&self, mut call: SparseCall<B>) -> Result<()> {
        let arguments = (call.locate)(&mut call.buffers);
        // SAFETY: `call` holds the buffers until this returns, and by then the request is done with them.
        let request = unsafe { SparseRequest::new(&self.dispatcher, arguments, call.length, call.options) }?;
        request.run(&mut self.dispatcher.turn(&call.options))
    }

    /// Starts `call`, as [`Communicator::start`] does. A call on device memory has finished by then.
    pub fn start_sparse<B: Send + 'static>(&self, call: SparseCall<B>) -> Pending<B> {
        let SparseCall { buffers, locate, length, options } = call;
        let mut buffers = Parked::new(buffers);
        let flight = Flight::new(&self.dispatcher, options, |done| {
            // SAFETY: the buffers are parked, and the handle frees or returns them only once `done` has finished.
            let request =
                unsafe { SparseRequest::new(&self.dispatcher, locate(buffers.get()), length, options) }?;
            let (at_once, queued) =
                (request.is_on_device(), self.dispatcher.context.list_queued(request.call()));
            let run = |turn: &mut Turn<'_>| {
                drop(queued);
                request.run(turn)
            };
            self.dispatcher.submit(at_once, options, done, Box::new(run))
        });
        Pending::new(buffers, flight)
    }

    /// Writes the sum of all ranks' blocks to every rank's `output`, and sends only blocks that some rank holds.
    ///
    /// Short for running [`SparseCall::all_reduce`].
    ///
    /// ```
    /// let comm = oxcl::Communicator::from_env()?;
    /// let mut sum = [9; 6];
    /// comm.sparse_all_reduce(&[1, 2, 10, 20], &[3i64, 2], 2, &mut sum)?;
    /// assert_eq!(sum, [0, 0, 10, 21, 2, 0].map(|each| each * comm.world_size() as i32));
    /// # Ok::<(), oxcl::Error>(())
    /// ```
    pub fn sparse_all_reduce(
        &self,
        values: &(impl Buffer + ?Sized),
        offsets: &(impl Buffer + ?Sized),
        block_length: usize,
        output: &mut (impl BufferMut + ?Sized),
    ) -> Result<()> {
        self.run_sparse(SparseCall::all_reduce(values, offsets, block_length, output))
    }

    /// The rows that any rank holds, each summed over all ranks.
    ///
    /// Short for running [`SparseCall::all_reduce_rows`].
    pub fn sparse_all_reduce_rows(
        &self,
        values: &(impl Buffer + ?Sized),
        indices: &(impl Buffer + ?Sized),
        row_length: usize,
    ) -> Result<Rows> {
        let mut sum = Rows::default();
        self.run_sparse(SparseCall::all_reduce_rows(values, indices, row_length, &mut sum)).map(|()| sum)
    }
}

/// An empty list with room for `len` items. Other ranks decide some lengths, so running out is an error.
fn with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    list.try_reserve_exact(len).map_err(|_| {
        crate::Error::out_of_memory("a sparse all-reduce", len.saturating_mul(size_of::<T>()))
    })?;
    Ok(list)
}
