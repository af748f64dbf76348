//! `oxcl bench`: times one kind of call at several sizes, and checks its results.

pub(crate) mod buffer;
mod measure;
mod report;
mod shape;
mod sparse;
mod values;
mod window;
pub(crate) mod workload;

use std::ffi::OsString;
use std::io::Write;

use oxcl::{Algorithm, Backend, Communicator, DataType, OpKind, Protocol, Transport};
use oxcl_core::MAX_CHANNELS;
use oxcl_core::settings::parse;

use self::report::Report;
use self::shape::Op;
use crate::{Device, Failure, Result, count_up_to, run};

/// `auto` is `None`. The alias keeps clap from taking the flag for one that may be absent.
type Auto<T> = Option<T>;

const MOST_REPEATS: usize = 1_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// The call to time
    #[arg(value_name = "OP")]
    call: Op,
    /// Start this many ranks here. Without it, this process is one rank of a job
    #[arg(short = 'n', long, value_name = "N", value_parser = count_up_to::<{ run::MOST_RANKS }>)]
    ranks: Option<usize>,
    /// Bind each rank to a core, as `oxcl run --pin` does
    #[arg(long, requires = "ranks")]
    pin: bool,
    /// Marks the ranks that `-n` started.
    #[arg(long, hide = true)]
    launched: bool,
    /// The sizes of the call's larger buffer
    #[arg(long, default_value = "8,4K,64K,1M,16M,128M", value_delimiter = ',', value_parser = parse::bytes)]
    sizes: Vec<usize>,
    /// The type of the elements
    #[arg(long, default_value = "f32")]
    dtype: DataType,
    /// For calls that reduce: sum, prod, max, min, avg, and, or, xor [default: sum]
    #[arg(long = "op", value_name = "REDUCTION")]
    reduction: Option<OpKind>,
    /// Where the buffers are
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// native, nccl or gloo
    #[arg(long, default_value = "auto", value_parser = parse::auto_or::<Backend>)]
    backend: Auto<Backend>,
    /// shm, tcp or plugin
    #[arg(long, default_value = "auto", value_parser = parse::auto_or::<Transport>)]
    transport: Auto<Transport>,
    /// One of those that `oxcl doctor` lists
    #[arg(long, default_value = "auto", value_parser = parse::auto_or::<Algorithm>)]
    algorithm: Auto<Algorithm>,
    /// ll or simple
    #[arg(long, default_value = "auto", value_parser = parse::auto_or::<Protocol>)]
    protocol: Auto<Protocol>,
    /// Sockets per peer, or CUDA blocks
    #[arg(long, default_value = "auto", value_parser = parse::auto_or_number::<1, MAX_CHANNELS>)]
    channels: Auto<usize>,
    /// How each call is made
    #[arg(long, default_value = "blocking")]
    mode: Mode,
    /// Give the ranks parts of different lengths
    #[arg(long)]
    uneven: bool,
    /// Give all-reduce an output apart from its input
    #[arg(long)]
    out_of_place: bool,
    /// The share of the blocks that each rank holds in a sparse all-reduce [default: 0.01]
    #[arg(long, value_parser = sparse::density)]
    density: Option<f64>,
    /// Elements in each of those blocks [default: 128]
    #[arg(long, value_name = "N", value_parser = count_up_to::<{ u32::MAX as usize }>)]
    block_length: Option<usize>,
    /// Time what a sparse all-reduce replaces: expanding the blocks on the host, then the dense call
    #[arg(long)]
    expand: bool,
    /// For put and get, make the window over the program's memory, and not an allocated one
    #[arg(long)]
    own_memory: bool,
    /// How many batches of calls to time at each size
    #[arg(long, value_name = "N", default_value = "7", value_parser = count_up_to::<MOST_REPEATS>)]
    batches: usize,
    /// Calls in a batch [default: 200 up to 64K, 20 up to 1M, then 2]
    #[arg(long, value_name = "N", value_parser = count_up_to::<MOST_REPEATS>)]
    calls: Option<usize>,
    /// Print one JSON object for each size
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    /// On the calling thread
    Blocking,
    /// Started, then waited for
    Async,
    /// Planned once; then started and waited for each time
    Persistent,
}

impl Args {
    /// `own_command` starts this program, and `flags` are the words that these arguments came from.
    pub fn execute(self, own_command: &[OsString], flags: &[OsString], out: &mut impl Write) -> Result {
        self.refuse_what_cannot_run()?;
        match self.ranks {
            Some(ranks) if !self.launched => {
                let command = [own_command, &["bench".into(), "--launched".into()], flags].concat();
                run::Args::new(ranks, self.pin, command).execute()
            }
            _ => self.sweep(out),
        }
    }

    /// Runs before any rank is started, so that a mistake is reported once.
    fn refuse_what_cannot_run(&self) -> Result {
        let (call, kind) = (self.call, self.call.kind());
        let has_route = self.algorithm.is_some() || self.protocol.is_some() || self.channels.is_some();
        let is_sparse = call == Op::SparseAllReduce;
        let has_blocks = self.density.is_some() || self.block_length.is_some() || self.expand;
        let is_plain = self.device == Device::Cpu && self.mode == Mode::Blocking;
        let misplaced = [
            ("--density, --block-length or --expand", has_blocks && !is_sparse),
            ("--op but sum", is_sparse && self.reduction() != Some(OpKind::Sum)),
            ("8-bit floats", is_sparse && matches!(self.dtype, DataType::F8E4M3 | DataType::F8E5M2)),
            ("--protocol or --channels", is_sparse && (self.protocol.is_some() || self.channels.is_some())),
            ("--mode persistent", is_sparse && self.mode == Mode::Persistent),
            ("--device or --mode with --expand", self.expand && !is_plain),
            ("--op", self.reduction.is_some() && !kind.reduces()),
            ("--uneven", self.uneven && !call.has_parts()),
            ("--out-of-place", self.out_of_place && call != Op::AllReduce),
            (
                "--algorithm, --protocol or --channels",
                has_route && (call == Op::SendRecv || call.is_one_sided()),
            ),
            ("--mode", call.is_one_sided() && self.mode != Mode::Blocking),
            (
                "--backend but native",
                call.is_one_sided() && self.backend.is_some_and(|it| it != Backend::Native),
            ),
            ("--own-memory", self.own_memory && !call.is_one_sided()),
        ];
        if let Some((flag, _)) = misplaced.into_iter().find(|(_, is_misplaced)| *is_misplaced) {
            return Err(Failure::Usage(format!("{call} takes no {flag}")));
        }
        self.reduce_op().check(self.dtype).map_err(|error| Failure::Usage(error.to_string()))?;
        if self.device == Device::Cuda {
            oxcl::cuda::device_count()?;
        }
        self.backend.map(oxcl::availability).transpose()?;
        Ok(())
    }

    /// NCCL takes only sends that have a place in their stream, and an exchange of those needs a group.
    fn is_queued(&self) -> bool {
        (self.call, self.backend, self.mode) == (Op::SendRecv, Some(Backend::Nccl), Mode::Blocking)
    }

    fn reduction(&self) -> Option<OpKind> {
        self.call.kind().reduces().then(|| self.reduction.unwrap_or(OpKind::Sum))
    }

    fn reduce_op(&self) -> oxcl::ReduceOp {
        // A factor of one costs what any other does, and leaves a sum to check against.
        let one = match self.dtype {
            DataType::I8 => 1i8.into(),
            DataType::U8 => 1u8.into(),
            DataType::I32 => 1i32.into(),
            DataType::U32 => 1u32.into(),
            DataType::I64 => 1i64.into(),
            DataType::U64 => 1u64.into(),
            DataType::F64 => 1f64.into(),
            _ => 1f32.into(),
        };
        self.reduction.unwrap_or(OpKind::Sum).with_factor(one)
    }

    fn sweep(&self, out: &mut impl Write) -> Result {
        let builder = Communicator::builder();
        let comm = match self.transport {
            Some(transport) => builder.transport(transport).build()?,
            None => builder.build()?,
        };
        let sizes = if self.call == Op::Barrier { &[0][..] } else { &self.sizes };
        let place = buffer::Place::new(self.device, &comm)?;
        if let (buffer::Place::Gpu(stream), true) = (&place, self.is_queued()) {
            comm.prepare(stream.device())?;
            // Only a collective can set NCCL up.
            comm.run(oxcl::Call::barrier().backend(Backend::Nccl))?;
        }
        let mut report = Report::new(self, &comm, sizes.len());
        let mut wrong = 0;
        for &size in sizes {
            let measure = if self.call.is_one_sided() { window::measure } else { measure::measure };
            let row = measure(self, &comm, &place, size, &|| report.advance())?;
            report.print(&row, out)?;
            wrong += row.wrong;
        }
        comm.close()?;
        match wrong {
            0 => Ok(()),
            _ => Err(Failure::Exit { code: 1, message: format!("{wrong} elements were wrong") }),
        }
    }
}
