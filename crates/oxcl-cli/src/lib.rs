//! The `oxcl` command: launcher, benchmark and reports.
//!
//! It is a library so that the Python package can carry it. The command is public; this API is not.

mod analyze;
mod bench;
mod doctor;
mod explain;
mod os;
mod run;
mod simulate;
mod table;
mod tune;

use std::ffi::OsString;
use std::io;

use clap::Parser;
use oxcl_trace::log;

/// Collective communication between the processes of a job.
#[derive(Parser)]
#[command(name = "oxcl", bin_name = "oxcl", version)]
enum Command {
    /// Start the ranks of a job on this host
    Run(run::Args),
    /// Time a call at several sizes, and check its results
    Bench(bench::Args),
    /// Show what this build can use here, and why it cannot use the rest
    Doctor,
    /// Predict each algorithm's time and traffic, without running anything
    Simulate(simulate::Args),
    /// Measure the candidates, and write a tuner file
    Tune(tune::Args),
    /// Say what would run a call, and which rule or setting chose it
    Explain(explain::Args),
    /// Give a verdict on a finished or running job
    Analyze(analyze::Args),
}

/// Why a command failed.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Library(#[from] oxcl_core::Error),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error("{message}")]
    Exit { code: u8, message: String },
}

type Result<T = (), E = Failure> = std::result::Result<T, E>;

impl Failure {
    fn exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) => 2,
            Self::Library(_) | Self::Output(_) => 1,
            Self::Exit { code, .. } => *code,
        }
    }
}

/// Runs a command line, whose first word is the program's name, and returns the exit code.
///
/// The process should exit afterwards: the launcher takes over its signals.
pub fn main(args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let args: Vec<OsString> = args.into_iter().map(Into::into).collect();
    let program = std::env::current_exe().ok().map(OsString::from).or_else(|| args.first().cloned());
    main_as(program.as_slice(), &args)
}

/// As [`main`], in a process that is not the `oxcl` binary. `own_command` starts another like it, as
/// `python -m oxcl` would; the benchmark starts its ranks with that.
pub fn main_as(own_command: &[OsString], args: &[OsString]) -> u8 {
    let command = match Command::try_parse_from(args) {
        Ok(command) => command,
        Err(error) => {
            let _ = error.print();
            return error.exit_code() as u8;
        }
    };
    log::print_log();
    let out = &mut io::stdout();
    let result = match command {
        Command::Run(run) => run.execute(),
        Command::Bench(bench) => bench.execute(own_command, &args[2..], out),
        Command::Analyze(analyze) => analyze.execute(out),
        Command::Explain(explain) => explain.execute(out),
        Command::Tune(tune) => tune.execute(own_command, &args[2..], out),
        Command::Doctor => doctor::report(out),
        Command::Simulate(simulate) => simulate.report(out),
    };
    match result {
        Ok(()) => 0,
        Err(failure) => {
            if !matches!(&failure, Failure::Output(error) if error.kind() == io::ErrorKind::BrokenPipe) {
                log::say(&failure);
            }
            failure.exit_code()
        }
    }
}

/// Parses a flag that counts something.
fn count_up_to<const MOST: usize>(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MOST).contains(count));
    count.ok_or_else(|| format!("expected a whole number from 1 to {MOST}"))
}

/// Where a call's buffers are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Device {
    Cpu,
    Cuda,
}
