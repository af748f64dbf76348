//! A blocking method for each common call.

use crate::{Buffer, BufferMut, Call, Communicator, ReduceOp, Result};

macro_rules! shorthand {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $ty:ty),*);)+) => {
        impl Communicator {$(
            $(#[$doc])*
            ///
            #[doc = concat!("Short for running [`Call::", stringify!($name), "`].")]
            #[inline]
            pub fn $name(&self, $($argument: $ty),*) -> Result<()> {
                self.run(Call::$name($($argument),*)).map(drop)
            }
        )+}
    };
}

shorthand! {
    /// Replaces `data` on every rank with its element-wise reduction over all ranks.
    all_reduce(data: &mut (impl BufferMut + ?Sized), op: ReduceOp);
    /// Writes the element-wise reduction of all inputs to every rank's `output`.
    all_reduce_into(input: &(impl Buffer + ?Sized), output: &mut (impl BufferMut + ?Sized), op: ReduceOp);
    /// Replaces `data` on every rank with that of `root`.
    broadcast(data: &mut (impl BufferMut + ?Sized), root: usize);
    /// Waits until all ranks have made the call.
    barrier();
    /// Replaces `data` on `root` with the reduction over all ranks.
    reduce(data: &mut (impl BufferMut + ?Sized), op: ReduceOp, root: usize);
    /// Writes all inputs, in rank order, to every rank's `output`.
    all_gather(input: &(impl Buffer + ?Sized), output: &mut (impl BufferMut + ?Sized));
    /// Reduces all inputs, and gives each rank its own part of the result.
    reduce_scatter(input: &(impl Buffer + ?Sized), output: &mut (impl BufferMut + ?Sized), op: ReduceOp);
    /// Sends each rank its own part of `input`, and collects theirs in rank order.
    all_to_all(input: &(impl Buffer + ?Sized), output: &mut (impl BufferMut + ?Sized));
    /// Writes all inputs, in rank order, to the `output` of `root`.
    gather(input: &(impl Buffer + ?Sized), output: &mut (impl BufferMut + ?Sized), root: usize);
    /// Gives each rank its own part of the `input` of `root`.
    scatter(input: &(impl Buffer + ?Sized), output: &mut (impl BufferMut + ?Sized), root: usize);
    /// Sends `data` to rank `to`.
    send(data: &(impl Buffer + ?Sized), to: usize, tag: u32);
    /// Receives the oldest message with `tag` from rank `from`.
    recv(data: &mut (impl BufferMut + ?Sized), from: usize, tag: u32);
}

impl Communicator {
    /// Receives a message with `tag` from any rank, and says which.
    pub fn recv_any(&self, data: &mut (impl BufferMut + ?Sized), tag: u32) -> Result<usize> {
        Ok(self.run(Call::recv_any(data, tag))?.source.expect("a receive has a source"))
    }
}
