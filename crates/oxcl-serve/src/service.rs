//! The four Thrift calls.

use std::io::{self, BufRead, Read, Take};

use oxcl_trace::dump::{self, CallState, Communicator, Dump, Shape};
use thrift::TConfiguration;
use thrift::protocol::{TBinaryInputProtocol, TBinaryOutputProtocol, TMessageType};
use thrift::server::TProcessor;

use crate::Site;
use crate::idl::{self, CommsTracingServiceSyncHandler, CommsTracingServiceSyncProcessor};

/// Room for a list is taken before its items are read, and each takes far more than its one byte on the wire.
const LONGEST_LIST: usize = 1 << 17;

/// Refuses lengths past `bytes` before anything is allocated for them.
pub fn within(bytes: usize) -> TConfiguration {
    let (most, config) = (Some(bytes), TConfiguration::builder().max_recursion_depth(Some(16)));
    let config = config.max_message_size(most).max_frame_size(most).max_string_size(most);
    let config = config.max_container_size(Some(bytes.min(LONGEST_LIST)));
    config.build().expect("a frame is no longer than a message")
}

/// Reads one call. Returns the bytes to send back, and whether the next call can be found in the input.
pub fn answer(input: &mut Take<impl BufRead>, framed: bool, site: &Site) -> io::Result<(Vec<u8>, bool)> {
    if framed {
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        let length = u64::from(u32::from_be_bytes(length));
        if length > input.limit() {
            return Err(io::Error::other(format!("a frame of {length} bytes is past the limit")));
        }
        input.set_limit(length);
    }
    let (config, mut answer) = (within(input.limit() as usize), Vec::new());
    CommsTracingServiceSyncProcessor::new(Service(site))
        .process(
            &mut TBinaryInputProtocol::with_config(&mut *input, true, config),
            &mut TBinaryOutputProtocol::new(&mut answer, true),
        )
        .map_err(io::Error::other)?;
    let understood = answer.get(3) == Some(&TMessageType::Reply.into());
    if framed {
        answer.splice(..0, (answer.len() as u32).to_be_bytes());
    }
    Ok((answer, understood && (!framed || input.limit() == 0)))
}

struct Service<'a>(&'a Site);

impl Service<'_> {
    /// The dump, with only the communicator `wanted`, if that names one.
    fn dump(&self, token: Option<String>, wanted: Option<String>) -> thrift::Result<Dump> {
        let refuse = |reason: &str| Err(idl::Refused { reason: reason.to_owned() }.into());
        if !self.0.admits(token.as_deref()) {
            return refuse("the job has a secret, and the request lacks its token");
        }
        let mut dump = (self.0.dump)();
        if let Some(wanted) = wanted {
            dump.communicators.retain(|comm| comm.id.to_string() == wanted);
            if dump.communicators.is_empty() {
                return refuse("no communicator has that id");
            }
        }
        Ok(dump)
    }
}

fn name_of(comm: &Communicator) -> idl::Comm {
    idl::Comm {
        id: comm.id.to_string(),
        name: comm.name.clone(),
        rank: comm.rank as i32,
        size: comm.members.len() as i32,
    }
}

/// The name that a dump stores for `value`.
fn word(value: serde_json::Result<serde_json::Value>) -> String {
    value.ok().and_then(|value| Some(value.as_str()?.to_owned())).unwrap_or_default()
}

fn long(value: Option<u64>) -> Option<i64> {
    value.map(|value| value as i64)
}

fn operation(seq: u64, shape: &Shape) -> idl::Operation {
    idl::Operation {
        kind: shape.kind.clone(),
        seq: seq as i64,
        dtype: shape.dtype.clone(),
        count: shape.count as i64,
        bytes: shape.bytes as i64,
        reduce_op: shape.op.clone(),
        root: shape.root.map(|root| root as i32),
        device: shape.device,
        backend: shape.backend.clone(),
        codepath: shape.codepath.clone(),
        algorithm: shape.algorithm.clone(),
        protocol: shape.protocol.clone(),
        channels: shape.channels as i32,
        threads: shape.threads as i32,
    }
}

fn coll_trace(comm: &Communicator, limit: usize) -> idl::CollTrace {
    let mut calls: Vec<_> = comm.collectives.iter().chain(&comm.point_to_point).collect();
    calls.sort_by_key(|call| call.enqueued);
    let convert = |call: &&dump::Call| idl::Call {
        operation: operation(call.seq, &call.shape),
        failed: call.state == CallState::Failed,
        enqueued_ns: call.enqueued as i64,
        started_ns: long(call.started),
        ended_ns: long(call.ended),
        gpu_ns: long(call.gpu_ns),
        step: long(call.step),
    };
    let those = |states: &[CallState]| -> Vec<_> {
        calls.iter().filter(|call| states.contains(&call.state)).map(convert).collect()
    };
    let mut past = those(&[CallState::Done, CallState::Failed]);
    past.drain(..past.len().saturating_sub(limit));
    idl::CollTrace {
        comm: name_of(comm),
        past,
        running: those(&[CallState::Running]),
        queued: those(&[CallState::Queued]),
    }
}

fn proxy_trace(comm: &Communicator) -> idl::ProxyTrace {
    let transfers = comm.transfers.iter().map(|transfer| idl::Transfer {
        kind: transfer.kind.clone(),
        seq: transfer.seq as i64,
        peer: transfer.peer.map(|peer| peer as i32),
        outgoing: transfer.send,
        chunks: transfer.chunks as i64,
        chunks_done: transfer.chunks_done as i64,
        bytes: transfer.bytes as i64,
        bytes_done: transfer.bytes_done as i64,
        waiting_for: word(serde_json::to_value(transfer.waiting)),
        since_ns: transfer.since as i64,
    });
    let traffic = comm.peers.iter().map(|peer| idl::Traffic {
        peer: peer.rank as i32,
        transport: peer.transport.clone(),
        sent_bytes: peer.sent_bytes as i64,
        received_bytes: peer.received_bytes as i64,
    });
    idl::ProxyTrace { comm: name_of(comm), transfers: transfers.collect(), traffic: traffic.collect() }
}

fn comm_state(comm: &Communicator) -> idl::CommState {
    idl::CommState {
        comm: name_of(comm),
        status: word(serde_json::to_value(comm.status)),
        collectives_begun: comm.begun as i64,
        failure: comm.failure.as_ref().map(|failure| idl::Failure {
            cause: failure.cause.clone(),
            ranks: failure.ranks.iter().map(|&rank| rank as i32).collect(),
            description: failure.message.clone(),
            time_ns: failure.time as i64,
        }),
    }
}

impl CommsTracingServiceSyncHandler for Service<'_> {
    fn handle_get_coll_trace(
        &self,
        request: idl::CollTraceRequest,
    ) -> thrift::Result<idl::CollTraceResponse> {
        let dump = self.dump(request.token, request.communicator)?;
        let limit = request.limit.map_or(usize::MAX, |limit| limit.max(0) as usize);
        Ok(idl::CollTraceResponse {
            traces: dump.communicators.iter().map(|comm| coll_trace(comm, limit)).collect(),
        })
    }

    fn handle_get_proxy_trace(
        &self,
        request: idl::ProxyTraceRequest,
    ) -> thrift::Result<idl::ProxyTraceResponse> {
        let dump = self.dump(request.token, request.communicator)?;
        Ok(idl::ProxyTraceResponse { traces: dump.communicators.iter().map(proxy_trace).collect() })
    }

    fn handle_get_comm_state(
        &self,
        request: idl::CommStateRequest,
    ) -> thrift::Result<idl::CommStateResponse> {
        let (site, dump) = (self.0, self.dump(request.token, request.communicator)?);
        let endpoint = |at: crate::Endpoint| idl::Endpoint {
            rank: at.rank as i32,
            host: at.host.map(|ip| ip.to_string()),
            port: at.port.into(),
        };
        Ok(idl::CommStateResponse {
            rank: site.rank as i32,
            world_size: site.world_size as i32,
            pid: dump.pid as i32,
            time_ns: dump.time as i64,
            step: long(dump.training.step),
            joined: site.endpoints.get().is_some(),
            communicators: dump.communicators.iter().map(comm_state).collect(),
            dump: (request.with_dump == Some(true)).then(|| dump.to_json()),
            endpoints: (request.with_endpoints == Some(true))
                .then(|| site.known_endpoints().into_iter().map(endpoint).collect()),
            host: dump.host,
        })
    }

    fn handle_get_slow_colls(
        &self,
        request: idl::SlowCollsRequest,
    ) -> thrift::Result<idl::SlowCollsResponse> {
        let dump = self.dump(request.token, request.communicator)?;
        let least = request.at_least_ns.unwrap_or(0).max(0) as u64;
        let calls = dump.communicators.iter().flat_map(|comm| {
            comm.slow.iter().filter(|slow| slow.took_ns >= least).map(|slow| idl::SlowColl {
                comm: name_of(comm),
                operation: operation(slow.seq, &slow.call),
                level: slow.level.clone(),
                ended_ns: slow.time as i64,
                took_ns: slow.took_ns as i64,
                usual_ns: long(slow.usual_ns),
                awaited: slow.awaited.map(|rank| rank as i32),
                step: long(slow.step),
            })
        });
        Ok(idl::SlowCollsResponse { calls: calls.collect() })
    }
}
