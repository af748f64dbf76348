//! Reaching a server that may not be up yet, by a name that may not resolve yet.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use oxcl_core::{Error, Result};

use super::StoreOptions;
use super::connection::{Connection, is_refusal};
use crate::deadline::{Backoff, Deadline};
use crate::net;
use crate::store::failure;
use crate::wire::Request;

/// What an attempt gets even at the deadline, so that its error is the address's and not the clock's.
const LEAST_PATIENCE: Duration = Duration::from_millis(250);

/// Tries every address of every host until one answers.
pub fn dial(
    hosts: &[String],
    port: u16,
    options: &StoreOptions,
    timeout: Duration,
) -> Result<(SocketAddr, Connection)> {
    let deadline = Deadline::after(timeout);
    let (mut backoff, mut tried) = (Backoff::new(), BTreeMap::new());
    // Short at first, so that an address that swallows packets does not use up the others' time.
    let mut patience = Duration::from_secs(1);
    let mut rounds = 0;
    loop {
        rounds += 1;
        let mut addresses = Vec::new();
        for host in hosts {
            match net::resolve(host, port) {
                Ok(found) => addresses.extend(found),
                Err(error) => _ = tried.insert(format!("the name {host:?}"), error),
            }
        }
        let mut refusals = 0;
        for &address in &addresses {
            let attempt =
                Connection::open(address, options, patience.min(deadline.left()).max(LEAST_PATIENCE));
            let error = match attempt.and_then(|connection| count_in(connection, options)) {
                Ok(connection) => return Ok((address, connection)),
                Err(error) => error,
            };
            if net::is_out_of_descriptors(&error) {
                return Err(Error::system("connect to the store", &error));
            }
            if is_refusal(&error) {
                refusals += 1;
                // Among an id's addresses, one may well lead to some other machine.
                if !options.demand_proof || refusals == addresses.len() {
                    return Err(refused(address, options, &error));
                }
            }
            tried.insert(address.to_string(), error);
        }
        if tried.values().any(|error| error.kind() == std::io::ErrorKind::TimedOut) {
            patience = (patience * 2).min(Duration::from_secs(16));
        }
        if !backoff.pause(deadline) {
            break;
        }
    }
    let places: Vec<_> = hosts.iter().map(|host| net::show(host, port)).collect();
    let tried: Vec<_> = tried.iter().map(|(what, error)| format!("{what}: {error}")).collect();
    let message = format!(
        "no store answered at {} in {timeout:.1?} ({rounds} attempts; {})",
        places.join(" or "),
        tried.join("; ")
    );
    Err(Error::Store { message, timed_out: true })
}

/// A PyTorch rank 0 that hosts the store waits until every rank has added 1 to `init/`.
fn count_in(mut connection: Connection, options: &StoreOptions) -> std::io::Result<Connection> {
    if options.count_in {
        connection.send(&[Request::Add(b"init/", 1)])?.integer()?;
    }
    Ok(connection)
}

fn refused(address: SocketAddr, options: &StoreOptions, why: &std::io::Error) -> Error {
    match options.rank {
        Some(rank) => Error::Startup {
            message: format!("rank {rank} cannot use the store at {address}: {why}"),
            ranks: vec![rank as usize],
        },
        None => failure(format!("cannot use the server at {address}: {why}")),
    }
}
