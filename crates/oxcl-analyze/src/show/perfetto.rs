//! All ranks' calls on one timeline, in the JSON form that Perfetto and Chrome read.

use std::io::{self, Write};

use oxcl_trace::dump::{CallState, Shape};
use serde::Serialize;
use serde_json::json;

use crate::Report;

#[derive(Serialize)]
struct Slice<'a> {
    name: &'a str,
    ph: &'static str,
    pid: usize,
    tid: usize,
    ts: f64,
    dur: f64,
    args: Arguments<'a>,
}

#[derive(Serialize)]
struct Arguments<'a> {
    seq: u64,
    state: CallState,
    bytes: u64,
    dtype: &'a str,
    backend: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    algorithm: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<u64>,
}

impl Report<'_> {
    /// Writes the timeline: a process for each rank, and a track for each of its communicators.
    pub fn write_perfetto(&self, out: &mut impl Write) -> io::Result<()> {
        let job = &self.job;
        let origin = job
            .sides()
            .map(|side| job.ranks[side.rank].at(side.comm.created))
            .reduce(f64::min)
            .unwrap_or(0.0);
        let micros = |seconds: f64| (seconds.max(0.0) * 1e9).round() / 1e3;
        let verdict =
            json!({ "name": self.verdict.summary, "ph": "i", "s": "g", "pid": 0, "tid": 0, "ts": 0 });
        write!(out, "{{\"traceEvents\":[\n{verdict}")?;
        // Numbers of tracks are unique in the file, as those of threads are in a system.
        let mut tracks = job.ranks.len();
        for (number, rank) in job.ranks.iter().enumerate() {
            let Some(dump) = rank.dump else { continue };
            // Process 0 has a meaning of its own.
            let pid = number + 1;
            let name = format!("rank {number} on {}", dump.host);
            write!(
                out,
                ",\n{}",
                json!({ "name": "process_name", "ph": "M", "pid": pid, "args": { "name": name } })
            )?;
            for side in &rank.sides {
                let (group, comm) = (&job.groups[side.group], side.comm);
                let stopped =
                    comm.failure.as_ref().map(|failure| failure.time).or(comm.closed).unwrap_or(dump.time);
                for (calls, suffix) in [(&comm.collectives, ""), (&comm.point_to_point, ", point to point")] {
                    // Calls that overlap go on tracks side by side. Each is here with the end of its last call.
                    let mut lanes: Vec<(usize, u64)> = Vec::new();
                    let mut calls: Vec<_> =
                        calls.iter().filter_map(|call| Some((call.started?, call))).collect();
                    calls.sort_by_key(|call| call.0);
                    for (start, call) in calls {
                        let lane = lanes.iter().position(|lane| lane.1 <= start).unwrap_or(lanes.len());
                        if lane == lanes.len() {
                            tracks += 1;
                            lanes.push((tracks, 0));
                            let args = json!({ "name": format!("{}{suffix}", group.label) });
                            write!(
                                out,
                                ",\n{}",
                                json!({ "name": "thread_name", "ph": "M", "pid": pid, "tid": tracks, "args": args })
                            )?;
                        }
                        lanes[lane].1 = call.ended.unwrap_or(stopped).max(start);
                        let Shape { kind, bytes, dtype, backend, algorithm, root, .. } = &*call.shape;
                        let (algorithm, peer) =
                            (algorithm.as_deref(), root.and_then(|root| group.member(root)));
                        let args = Arguments {
                            seq: call.seq,
                            state: call.state,
                            bytes: *bytes,
                            dtype,
                            backend,
                            algorithm,
                            peer,
                            step: call.step,
                        };
                        let (ts, dur) =
                            (micros(rank.at(start) - origin), (lanes[lane].1 - start) as f64 / 1e3);
                        out.write_all(b",\n")?;
                        serde_json::to_writer(
                            &mut *out,
                            &Slice { name: kind, ph: "X", pid, tid: lanes[lane].0, ts, dur, args },
                        )?;
                    }
                }
            }
        }
        writeln!(out, "\n]}}")
    }
}
