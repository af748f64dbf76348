//! `oxcl run`: starts the ranks of a job on this host, and hosts the store that they meet through.

mod supervisor;

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::time::Duration;

use oxcl_core::Error;
use oxcl_core::settings::{self, Config, Hints, parse};
use oxcl_store::{ServerOptions, StoreServer};

use self::supervisor::Supervisor;
use crate::{Failure, Result, count_up_to, os};

/// More processes than this on one host are surely a typing mistake.
pub const MOST_RANKS: usize = 4096;
const LOOPBACK: &str = "127.0.0.1";

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = count_up_to::<MOST_RANKS>)]
    ranks: usize,
    /// Bind rank r to the r-th core that this command may use, wrapping around
    #[arg(long)]
    pin: bool,
    /// Let the other ranks run on after one fails, for programs that shrink
    #[arg(long, conflicts_with = "grace")]
    keep_going: bool,
    /// How long the other ranks have to exit by themselves after one fails [default: 3]
    #[arg(long, value_name = "SECONDS", value_parser = parse::seconds)]
    grace: Option<Duration>,
    /// The program that every rank runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    pub fn new(ranks: usize, pin: bool, command: Vec<OsString>) -> Self {
        Self { ranks, pin, keep_going: false, grace: None, command }
    }

    pub fn execute(self) -> Result {
        // First, so that the group's guard inherits none of the store's sockets.
        let group = os::Group::new().map_err(|error| Error::system("set up a process group", &error))?;
        let secret = Config::capture(&Hints::default())?.get(&settings::SECRET);
        let store =
            StoreServer::bind(&format!("{LOOPBACK}:0"), ServerOptions::default().secret(secret.as_deref()))?;
        let grace = (!self.keep_going).then(|| self.grace.unwrap_or(Duration::from_secs(3)));
        let mut supervisor = Supervisor::new(group, grace);

        let run_id = format!("oxcl-{:016x}", fastrand::u64(..));
        for rank in 0..self.ranks {
            let mut command = self.command_of(rank, store.port(), &run_id);
            if self.pin {
                os::pin(&mut command, rank).map_err(|error| Error::system("pin a rank to a core", &error))?;
            }
            supervisor.start(command).map_err(|error| self.cannot_start(rank, &error))?;
        }
        supervisor.wait()
    }

    /// The program, with the variables that torchrun would give it.
    fn command_of(&self, rank: usize, port: u16, run_id: &str) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        command.envs(["RANK", "LOCAL_RANK", "ROLE_RANK"].map(|name| (name, rank.to_string())));
        command.envs(
            ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"].map(|name| (name, self.ranks.to_string())),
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
        if self.ranks > 1 && std::env::var_os("OMP_NUM_THREADS").is_none() {
            command.env("OMP_NUM_THREADS", "1");
        }
        command
    }

    /// The codes are the ones that shells use.
    fn cannot_start(&self, rank: usize, error: &io::Error) -> Failure {
        let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        let what = format!("start {:?} as rank {rank}", self.command[0]);
        Failure::Exit { code, message: Error::system(what, error).to_string() }
    }
}
