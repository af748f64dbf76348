//! A rank's place in its job, and how it opens the job's store.

#[cfg(test)]
mod tests;
mod variables;

use std::sync::Arc;
use std::time::Duration;

use oxcl_core::{Error, MAX_RANKS, Result};

use crate::meeting::Lease;
use crate::{Meeting, ServerOptions, StoreOptions, TcpStore, join, net};

/// Who this rank is, and where the job's store is. The default is a job of one rank.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Launch {
    /// This rank.
    pub rank: usize,
    /// How many ranks there are.
    pub world_size: usize,
    /// This rank's number among those on its host, if the launcher says.
    pub local_rank: Option<usize>,
    /// The store's host and port. A job of one rank needs none.
    pub master: Option<(String, u16)>,
    /// Whether something else serves the store, as torchrun does. Otherwise rank 0 does.
    pub store_is_external: bool,
    /// Whether the launcher started all ranks on this host, whatever name it gives the store.
    pub on_one_host: bool,
    /// The launcher's name for this job, if the port was derived from it. The job's keys are kept under it,
    /// so that two jobs that happen on one port do not mix.
    pub job: Option<String>,
}

impl Default for Launch {
    fn default() -> Self {
        Self {
            rank: 0,
            world_size: 1,
            local_rank: None,
            master: None,
            store_is_external: false,
            on_one_host: false,
            job: None,
        }
    }
}

pub(crate) fn check_rank(rank: usize, world_size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&world_size) {
        return Err(Error::invalid(format!("the world size is {world_size}, and must be 1 to {MAX_RANKS}")));
    }
    if rank >= world_size {
        return Err(Error::invalid(format!("rank {rank} is not below the world size, {world_size}")));
    }
    Ok(())
}

/// How rank 0 reaches its own host. Not by its name, which may not resolve yet, or not from in here.
fn own_name(host: &str) -> &str {
    if net::loopback(host).is_some() { host } else { "localhost" }
}

impl Launch {
    /// A rank of a job whose rank 0 serves the store at `address`, which is `host:port`.
    pub fn new(rank: usize, world_size: usize, address: &str) -> Result<Self> {
        check_rank(rank, world_size)?;
        let master = net::split(address)?;
        if master.1 == 0 && world_size > 1 {
            return Err(Error::invalid(format!("the other ranks cannot find port 0 of {address:?}")));
        }
        Ok(Self { rank, world_size, master: Some(master), ..Self::default() })
    }

    /// Reads the variables of torchrun, Open MPI, MPICH or Slurm. With none set, the job is one rank.
    pub fn from_env() -> Result<Self> {
        variables::read(&|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    /// Connects to the job's store. Rank 0 first starts it, unless it is external or this process already has.
    pub fn open_store(&self, secret: Option<&str>, timeout: Duration) -> Result<Meeting> {
        check_rank(self.rank, self.world_size)?;
        let (host, port) = match &self.master {
            Some((host, port)) => (net::bare(host), *port),
            None if self.world_size == 1 => ("127.0.0.1", 0),
            None => return Err(Error::invalid("a job of several ranks needs the address of its store")),
        };
        let loopback = net::loopback(host).is_some();
        let mut options = self.options(secret).timeout(timeout).count_as_worker();
        options.rank = Some(self.rank as u32);
        if self.rank == 0 && !(self.store_is_external && self.master.is_some()) {
            let lease = Lease::take(host, port, ServerOptions::default().secret(secret));
            let lease = lease.map_err(|error| self.name_rival(error, secret))?;
            let port = lease.port;
            options.server = Some(Arc::new(lease));
            let own = own_name(host);
            let mut meeting = Meeting::new(TcpStore::connect_any(vec![own.into()], port, options)?, loopback);
            meeting.local_ip = meeting.local_ip.or_else(|| net::route_to(host, port));
            return Ok(meeting);
        }
        match TcpStore::connect_any(vec![host.into()], port, options) {
            Err(Error::Store { message, timed_out: true }) if !self.store_is_external => {
                Err(Error::Startup {
                    message: format!("rank 0, which serves the store, is missing: {message}"),
                    ranks: vec![0],
                })
            }
            store => Ok(Meeting::new(store?, loopback || self.on_one_host)),
        }
    }

    fn options(&self, secret: Option<&str>) -> StoreOptions {
        self.job.iter().fold(StoreOptions::default().secret(secret), |options, job| options.prefix(job))
    }

    /// If what keeps this rank 0 from serving is another, tells that one, and says so.
    fn name_rival(&self, error: Error, secret: Option<&str>) -> Error {
        let (Error::Store { .. }, Some((host, port))) = (&error, &self.master) else { return error };
        let options = self.options(secret).timeout(Duration::ZERO);
        let store = TcpStore::connect_any(vec![own_name(net::bare(host)).into()], *port, options);
        if !store.and_then(|store| join::report_rival(&store)).unwrap_or(false) {
            return error;
        }
        let message =
            format!("duplicate rank 0: port {port} is in use by another rank 0, of this job or another");
        Error::Startup { message, ranks: vec![0] }
    }

    /// Adds to a failed start-up what only this rank can know: that it serves a store where nobody looks.
    pub fn explain(&self, error: Error) -> Error {
        match (error, &self.master) {
            (Error::Startup { message, ranks }, Some((host, _)))
                if self.rank == 0 && !self.store_is_external && net::is_elsewhere(net::bare(host)) =>
            {
                let message = format!(
                    "{message}; {host} is not an address of this host, so this may be a duplicate rank 0, or on \
                     the wrong host"
                );
                Error::Startup { message, ranks }
            }
            (error, _) => error,
        }
    }
}
