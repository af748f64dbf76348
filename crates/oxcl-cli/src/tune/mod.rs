//! `oxcl tune`: times the ways to run each call, or reads saved times, and writes the best as a tuner file.

mod rules;
mod sweep;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use oxcl::{Algorithm, Backend, CallKind, Communicator, DataType, Protocol, Transport};
use oxcl_core::MAX_CHANNELS;
use oxcl_core::settings::parse;
use oxcl_schedule::{Pattern, Topology};
use oxcl_tune::collective;

use crate::{Device, Failure, Result, count_up_to, run};

/// `auto` is `None`. The alias keeps clap from taking the flag for one that may be absent.
type Auto<T> = Option<T>;

#[derive(clap::Args)]
pub struct Args {
    /// The collectives to tune [default: all]
    #[arg(value_name = "OP", value_parser = collective)]
    kinds: Vec<CallKind>,
    /// The tuner file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Start this many ranks here. Without it, this process is one rank of a job
    #[arg(short = 'n', long, value_name = "N", value_parser = count_up_to::<{ run::MOST_RANKS }>)]
    ranks: Option<usize>,
    /// Bind each rank to a core, as `oxcl run --pin` does
    #[arg(long, requires = "ranks")]
    pin: bool,
    /// Marks the ranks that `-n` started.
    #[arg(long, hide = true)]
    launched: bool,
    /// Measure nothing, and use this output of `oxcl bench --json` or `oxcl tune --json`
    #[arg(long, value_name = "FILE", num_args = 1..)]
    #[arg(conflicts_with_all = ["ranks", "sizes", "dtype", "device", "transport", "channels", "rounds", "json"])]
    from: Vec<PathBuf>,
    /// The sizes of the call's larger buffer
    #[arg(long, default_value = "16,256,1K,4K,16K,64K,256K,1M,4M,16M", value_delimiter = ',', value_parser = parse::bytes)]
    sizes: Vec<usize>,
    /// The type of the elements
    #[arg(long, default_value = "f32")]
    dtype: DataType,
    /// Where the buffers are
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// shm, tcp or plugin
    #[arg(long, default_value = "auto", value_parser = parse::auto_or::<Transport>)]
    transport: Auto<Transport>,
    /// The sockets per peer, or CUDA blocks, to try [default: auto, and between hosts also 4]
    #[arg(long, value_delimiter = ',', value_parser = parse::auto_or_number::<1, MAX_CHANNELS>)]
    channels: Vec<Auto<usize>>,
    /// How often to time the candidates that stay close to the best
    #[arg(long, value_name = "N", default_value = "31", value_parser = count_up_to::<10_000>)]
    rounds: usize,
    /// Also use algorithms that add floats in another order than the fixed one
    #[arg(long)]
    any_order: bool,
    /// Print one JSON object for each candidate at each size, in place of the rules
    #[arg(long)]
    json: bool,
}

/// The time of one way to run one call. Its keys are those of `oxcl bench --json`.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
struct Timing {
    op: CallKind,
    ranks: usize,
    hosts: Option<usize>,
    bytes: u64,
    backend: Backend,
    algorithm: Algorithm,
    protocol: Option<Protocol>,
    channels: Option<usize>,
    time_us: f64,
    /// Whether it is what runs without a tuner file.
    #[serde(default)]
    default: bool,
}

impl Args {
    /// `own_command` starts this program, and `flags` are the words that these arguments came from.
    pub fn execute(self, own_command: &[OsString], flags: &[OsString], out: &mut impl Write) -> Result {
        if !self.from.is_empty() {
            self.check_output()?;
            return self.finish(rules::read_timings(&self.from)?, "saved times", out);
        }
        if self.device == Device::Cuda {
            oxcl::cuda::device_count()?;
        }
        if let (Some(ranks), false) = (self.ranks, self.launched) {
            self.check_output()?;
            let command = [own_command, &["tune".into(), "--launched".into()], flags].concat();
            return run::Args::new(ranks, self.pin, command).execute();
        }
        let builder = Communicator::builder().hint("tuner_file", "none").hint("tuner_plugin", "none");
        let comm = self.transport.into_iter().fold(builder, oxcl::Builder::transport).build()?;
        let writes = comm.rank() == 0;
        if writes {
            self.check_output()?;
        }
        let timings = sweep::measure(&self, &comm)?;
        comm.close()?;
        let subject =
            format!("{} on the {}", self.dtype, if self.device == Device::Cpu { "CPU" } else { "GPU" });
        if writes { self.finish(timings, &subject, out) } else { Ok(()) }
    }

    /// A slip in the path should not cost the measurements.
    fn check_output(&self) -> Result {
        let is_output = |input: &PathBuf| {
            input.canonicalize().is_ok_and(|input| self.output.canonicalize().is_ok_and(|it| it == input))
        };
        if self.from.iter().any(is_output) {
            return Err(Failure::Usage(format!(
                "-o {} would replace the saved times",
                self.output.display()
            )));
        }
        let folder = self.output.parent().filter(|folder| *folder != Path::new(""));
        if folder.is_none_or(Path::is_dir) && (self.output.is_file() || !self.output.exists()) {
            return Ok(());
        }
        Err(Failure::Usage(format!("-o {}: expected a file in a folder that exists", self.output.display())))
    }

    /// A rule applies to every type, so it has to keep the order even if integers were timed.
    fn may_use(&self, kind: CallKind, algorithm: Algorithm, ranks: usize) -> bool {
        let pattern = Pattern { kind, algorithm, root: 0, pairwise: false };
        // Past two ranks, neither question depends on how many there are, or where.
        let topology = Topology::from_labels(0..ranks.min(3));
        (self.kinds.is_empty() || self.kinds.contains(&kind))
            && oxcl_schedule::supports(pattern, &topology)
            && (self.any_order || oxcl_schedule::keeps_order(pattern, &topology))
    }

    fn finish(&self, mut timings: Vec<Timing>, subject: &str, out: &mut impl Write) -> Result {
        timings.retain(|timing| self.may_use(timing.op, timing.algorithm, timing.ranks));
        if timings.is_empty() {
            let message = "there is no usable time of a collective on the native backend".to_owned();
            return Err(Failure::Exit { code: 1, message });
        }
        let file = rules::tuner_file(&timings, subject);
        // If either the file or the output cannot be written, the other still has the results.
        let written = oxcl_tune::replace_file(&self.output, file.as_bytes());
        let printed = self.print(&file, &timings, out);
        written?;
        printed
    }

    fn print(&self, file: &str, timings: &[Timing], out: &mut impl Write) -> Result {
        if !self.json {
            return Ok(write!(out, "{file}")?);
        }
        for timing in timings {
            writeln!(out, "{}", serde_json::to_string(timing).map_err(std::io::Error::from)?)?;
        }
        Ok(())
    }
}
