//! Asks one rank for its dump.

use std::io::{BufReader, BufWriter, ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use oxcl_trace::dump::Dump;
use thrift::protocol::{TBinaryInputProtocol, TBinaryOutputProtocol};

use crate::idl::{self, CommsTracingServiceSyncClient, TCommsTracingServiceSyncClient};
use crate::timed::Timed;
use crate::{Endpoint, Token, service};

const LONGEST_ANSWER: usize = 256 << 20;

/// What a rank said.
pub struct Answer {
    /// Its rank.
    pub rank: usize,
    /// Its state.
    pub dump: Dump,
    /// Where the ranks serve, if that was asked.
    pub endpoints: Vec<Endpoint>,
}

/// Why a rank said nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Unanswered {
    /// Nothing listens there.
    Absent,
    /// Its host took the connection, so no firewall is in the way, and then the time ran out.
    Silent,
    /// It wants another token.
    Refused,
    /// Anything else.
    Failed(String),
}

impl std::fmt::Display for Unanswered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Absent => "nothing listens there",
            Self::Silent => "it did not answer in time",
            Self::Refused => "it wants the job's OXCL_SECRET",
            Self::Failed(why) => why,
        })
    }
}

/// Gets the dump of the rank at `address`, waiting up to `time` to connect and as long for the answer.
pub fn ask(
    address: SocketAddr,
    token: Option<&Token>,
    endpoints: bool,
    time: Duration,
) -> Result<Answer, Unanswered> {
    let socket = TcpStream::connect_timeout(&address, time).map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => Unanswered::Absent,
        _ => Unanswered::Failed(error.to_string()),
    })?;
    let (socket, began) = (Timed::new(&socket, time), std::time::Instant::now());
    let input = BufReader::new(socket).take(LONGEST_ANSWER as u64);
    let mut client = CommsTracingServiceSyncClient::new(
        TBinaryInputProtocol::with_config(input, true, service::within(LONGEST_ANSWER)),
        TBinaryOutputProtocol::new(BufWriter::new(socket), true),
    );
    let request = idl::CommStateRequest::new(token.map(|token| token.0.clone()), None, true, endpoints);
    let state = client.get_comm_state(request).map_err(|error| match error {
        thrift::Error::User(_) => Unanswered::Refused,
        // The system's timer may run out a tick early.
        _ if began.elapsed() > time.mul_f32(0.9) => Unanswered::Silent,
        error => Unanswered::Failed(format!("it does not answer as a rank does ({error})")),
    })?;
    let dump = Dump::from_json(state.dump.unwrap_or_default().as_bytes());
    let endpoint = |at: idl::Endpoint| {
        let host = at.host.map(|host| host.parse()).transpose().ok()?;
        Some(Endpoint { rank: at.rank.try_into().ok()?, host, port: at.port.try_into().ok()? })
    };
    Ok(Answer {
        rank: state.rank as usize,
        dump: dump.map_err(|error| Unanswered::Failed(error.to_string()))?,
        endpoints: state.endpoints.into_iter().flatten().filter_map(endpoint).collect(),
    })
}
