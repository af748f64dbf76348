//! `oxcl run`: starts the ranks of a job on this host, and hosts the store that they meet through.

#[cfg(target_os = "linux")]
mod stand_in;
mod supervisor;

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::time::Duration;

use oxcl_core::Error;
use oxcl_core::settings::{self, Config, Hints, parse};
use oxcl_store::{ServerOptions, StoreServer};

#[cfg(target_os = "linux")]
use self::stand_in::preload_list;
use self::supervisor::Supervisor;
use crate::{Failure, Result, count_up_to, os};

/// More processes than this on one host are surely a typing mistake.
pub const MOST_RANKS: usize = 4096;
const LOOPBACK: &str = "127.0.0.1";

#[cfg(not(target_os = "linux"))]
fn preload_list(_: &Config) -> Result<OsString> {
    Err(Failure::Usage("--nccl needs Linux".to_owned()))
}

/// Unlike a timeout, it may be 0.
fn grace(text: &str) -> Result<Duration, String> {
    if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { parse::seconds(text) }
}

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = count_up_to::<MOST_RANKS>, required_unless_present = "nccl")]
    ranks: Option<usize>,
    /// Preload oxcl's stand-in for libnccl.so.2. Without -n, run the program once, such as torchrun or a rank of mpirun
    #[arg(long)]
    nccl: bool,
    /// Bind rank r to the r-th core that this command may use, wrapping around
    #[arg(long, requires = "ranks")]
    pin: bool,
    /// Let the other ranks run on after one fails, for programs that shrink
    #[arg(long, conflicts_with = "grace", requires = "ranks")]
    keep_going: bool,
    /// How long the other ranks have to exit by themselves after one fails [default: 3]
    #[arg(long, value_name = "SECONDS", value_parser = grace, requires = "ranks")]
    grace: Option<Duration>,
    /// The program that every rank runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    pub fn new(ranks: usize, pin: bool, command: Vec<OsString>) -> Self {
        Self { ranks: Some(ranks), nccl: false, pin, keep_going: false, grace: None, command }
    }

    pub fn execute(self) -> Result {
        let config = Config::capture(&Hints::default())?;
        let preload = self.nccl.then(|| preload_list(&config)).transpose()?;
        let program = || {
            let mut command = Command::new(&self.command[0]);
            command.args(&self.command[1..]).envs(preload.iter().map(|list| ("LD_PRELOAD", list)));
            command
        };
        let Some(ranks) = self.ranks else {
            return Err(self.cannot_start("", &os::become_program(program())));
        };

        // First, so that the group's guard inherits none of the store's sockets.
        let group = os::Group::new().map_err(|error| Error::system("set up a process group", &error))?;
        let secret = config.get(&settings::SECRET);
        let store =
            StoreServer::bind(&format!("{LOOPBACK}:0"), ServerOptions::default().secret(secret.as_deref()))?;
        let grace = (!self.keep_going).then(|| self.grace.unwrap_or(Duration::from_secs(3)));
        let mut supervisor = Supervisor::new(group, grace);

        let run_id = format!("oxcl-{:016x}", fastrand::u64(..));
        for rank in 0..ranks {
            let mut command = Self::as_rank(program(), rank, ranks, store.port(), &run_id);
            if self.pin {
                os::pin(&mut command, rank).map_err(|error| Error::system("pin a rank to a core", &error))?;
            }
            supervisor
                .start(command)
                .map_err(|error| self.cannot_start(&format!(" as rank {rank}"), &error))?;
        }
        supervisor.wait()
    }

    /// The program, with the variables that torchrun would give it.
    fn as_rank(mut command: Command, rank: usize, ranks: usize, port: u16, run_id: &str) -> Command {
        command.envs(["RANK", "LOCAL_RANK", "ROLE_RANK"].map(|name| (name, rank.to_string())));
        command.envs(
            ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"].map(|name| (name, ranks.to_string())),
        );
        command.envs([
            ("GROUP_RANK", "0"),
            ("GROUP_WORLD_SIZE", "1"),
            ("ROLE_NAME", "default"),
            ("MASTER_ADDR", LOOPBACK),
            ("MASTER_PORT", &port.to_string()),
            ("TORCHELASTIC_RUN_ID", run_id),
            ("TORCHELASTIC_RESTART_COUNT", "0"),
            ("TORCHELASTIC_MAX_RESTARTS", "0"),
            ("TORCHELASTIC_USE_AGENT_STORE", "True"),
        ]);
        // Otherwise every rank starts a thread for each core.
        if ranks > 1 && std::env::var_os("OMP_NUM_THREADS").is_none() {
            command.env("OMP_NUM_THREADS", "1");
        }
        command
    }

    /// The codes are the ones that shells use.
    fn cannot_start(&self, role: &str, error: &io::Error) -> Failure {
        let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        let what = format!("start {:?}{role}", self.command[0]);
        Failure::Exit { code, message: Error::system(what, error).to_string() }
    }
}
