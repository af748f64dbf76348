//! Copies and sums many small pieces of device memory in one launch. The structs mirror kernels/scatter.cuh.

use std::sync::Arc;

use oxcl_core::{DataType, Result};

use crate::{Allocation, OwnedStream, Stream};

/// One team of threads takes a whole piece, so longer ones are cut to share the work out.
const LONGEST_PIECE: usize = 4096;
const THREADS: u32 = 256;
const TEAM: u32 = 32;

#[repr(C)]
#[derive(Debug)]
struct Piece {
    target: u64,
    bytes: u64,
    first: u64,
    sources: u64,
}

#[repr(C)]
struct Argument {
    into: u64,
    from: u64,
    pieces: u64,
    piece_count: u64,
    sources: u64,
    dtype: u32,
    unused: u32,
}

/// The pieces of a [`Scatter`], while they are gathered on the host.
#[derive(Debug)]
pub struct Pieces {
    dtype: DataType,
    pieces: Vec<Piece>,
    sources: Vec<u64>,
}

impl Pieces {
    /// No pieces yet. The type is not an 8-bit float.
    pub fn new(dtype: DataType) -> Self {
        Self { dtype, pieces: Vec::new(), sources: Vec::new() }
    }

    /// Adds `len` elements at `target`, which get the sum, in order, of those at each of one or more `sources`.
    pub fn add(&mut self, target: usize, len: usize, sources: &[usize]) {
        let size = self.dtype.size();
        for done in (0..len * size).step_by(LONGEST_PIECE) {
            self.pieces.push(Piece {
                target: (target * size + done) as u64,
                bytes: LONGEST_PIECE.min(len * size - done) as u64,
                first: self.sources.len() as u64,
                sources: sources.len() as u64,
            });
            self.sources.extend(sources.iter().map(|source| (source * size + done) as u64));
        }
    }

    /// Copies them to the device, and waits for `stream` to have done so.
    pub fn upload(self, stream: &Arc<OwnedStream>) -> Result<Scatter> {
        let (pieces, sources) = (size_of_val(&self.pieces[..]), size_of_val(&self.sources[..]));
        let table = Allocation::new(stream.clone(), pieces + sources)?;
        // SAFETY: the table has room for both lists, and each copy is waited for.
        unsafe {
            stream.copy_now(table.address(), self.pieces.as_ptr() as u64, pieces)?;
            stream.copy_now(table.address() + pieces as u64, self.sources.as_ptr() as u64, sources)?;
        }
        Ok(Scatter { dtype: self.dtype, table, piece_count: self.pieces.len() as u64 })
    }
}

/// Pieces on the device, ready for the kernel.
#[derive(Debug)]
pub struct Scatter {
    dtype: DataType,
    table: Allocation,
    piece_count: u64,
}

impl Scatter {
    /// Queues the kernel, with the given numbers of blocks and of threads in each, or with enough to fill the GPU.
    ///
    /// # Safety
    /// The targets are apart and lie in the buffer at `into`, and the sources in another at `from`. Both buffers,
    /// and `self`, stay valid until the stream has run the kernel.
    pub unsafe fn launch(&self, stream: Stream, into: u64, from: u64, shape: [Option<u32>; 2]) -> Result<()> {
        if self.piece_count == 0 {
            return Ok(());
        }
        let (device, pieces, piece_count) = (stream.device(), self.table.address(), self.piece_count);
        let threads = shape[1].unwrap_or(THREADS);
        let enough = piece_count.div_ceil(u64::from(threads / TEAM).max(1));
        let blocks = shape[0].unwrap_or(enough.min(u64::from(device.multiprocessors) * 8) as u32);
        let sources = pieces + piece_count * size_of::<Piece>() as u64;
        let argument =
            Argument { into, from, pieces, piece_count, sources, dtype: self.dtype as u32, unused: 0 };
        // SAFETY: it is the kernel's argument, and the caller vouches for its addresses.
        unsafe { stream.launch(&device.enter()?, device.kernels()?.scatter, [blocks, threads], &argument) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_ptx_has_the_kernel_with_our_argument() {
        let parameter = format!(".align 8 .b8 oxcl_scatter_param_0[{}]", size_of::<super::Argument>());
        assert!(crate::module::PTX.contains(&parameter));
    }
}
