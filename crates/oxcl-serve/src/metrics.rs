//! A dump in Prometheus's text format.

use std::fmt::{Display, Write};

use oxcl_trace::dump::{Call, CallState, Communicator, Dump, Peer, Statistics, Status};

struct Page(String);

impl Page {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        _ = writeln!(self.0, "# HELP oxcl_{name} {help}\n# TYPE oxcl_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        _ = writeln!(self.0, "oxcl_{name}{{{labels}}} {value}");
    }

    fn all(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (impl AsRef<str>, f64)>) {
        self.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        samples.into_iter().for_each(|(labels, value)| self.sample(name, labels.as_ref(), value));
    }
}

/// A label's value, quoted. Some parsers end a line at other control characters too, so those are replaced.
fn quoted(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!(
        "\"{}\"",
        escaped.replace(|c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}'), "\u{fffd}")
    )
}

fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

fn calls_in(comm: &Communicator, state: CallState) -> impl Iterator<Item = &Call> {
    comm.collectives.iter().chain(&comm.point_to_point).filter(move |call| call.state == state)
}

pub fn page(dump: &Dump) -> String {
    let mut page = Page(String::new());
    let process = format!("rank=\"{}\"", dump.rank);
    let job = dump.training.job.as_deref().unwrap_or_default();
    let about = format!(
        "{process},host={},version={},training_job={}",
        quoted(&dump.host),
        quoted(&dump.oxcl),
        quoted(job)
    );
    page.all("info", "Always 1. Its labels describe the process.", [(about, 1.0)]);
    page.all("world_size", "The ranks in the job.", [(&process, dump.world_size as f64)]);
    page.all("step", "The training step.", dump.training.step.map(|step| (&process, step as f64)));
    let waiting = dump.startups.iter().filter(|startup| startup.failure.is_none()).count();
    page.all("startups_waiting", "Communicators that wait for ranks to join.", [(&process, waiting as f64)]);

    let label = |comm: &Communicator| {
        format!("{process},comm=\"{}\",comm_name={},comm_rank=\"{}\"", comm.id, quoted(&comm.name), comm.rank)
    };
    let comms: Vec<_> = dump.communicators.iter().map(|comm| (label(comm), comm)).collect();
    let mut each = |name, help, value: &dyn Fn(&Communicator) -> f64| {
        page.all(name, help, comms.iter().map(|(labels, comm)| (labels, value(comm))));
    };
    each("comm_size", "The ranks in the communicator.", &|comm| comm.members.len() as f64);
    each("comm_open", "0 once it is closed.", &|comm| f64::from(comm.status != Status::Closed));
    each("comm_failed", "1 once it has failed.", &|comm| f64::from(comm.failure.is_some()));
    each("collectives_begun_total", "Collectives that have begun.", &|comm| comm.begun as f64);
    each("calls_running", "Calls under way.", &|comm| calls_in(comm, CallState::Running).count() as f64);
    each("calls_queued", "Calls that wait for their turn.", &|comm| {
        calls_in(comm, CallState::Queued).count() as f64
    });
    each("running_call_seconds", "The age of the oldest call under way, or 0.", &|comm| {
        let oldest =
            calls_in(comm, CallState::Running).map(|call| call.started.unwrap_or(call.enqueued)).min();
        oldest.map_or(0.0, |began| seconds(dump.time.saturating_sub(began)))
    });
    let mut traffic = |name, help, value: fn(&Peer) -> f64| {
        each(name, help, &|comm| comm.peers.iter().map(value).fold(0.0, |sum, value| sum + value));
    };
    traffic("sent_bytes_total", "Payload sent on native links.", |peer| peer.sent_bytes as f64);
    traffic("received_bytes_total", "Payload received on native links.", |peer| peer.received_bytes as f64);
    traffic("late_peer_seconds_total", "Time spent waiting for peers to enter calls.", |peer| {
        seconds(peer.late_ns)
    });

    let kinds = comms.iter().flat_map(|(labels, comm)| {
        comm.statistics.iter().map(move |of| {
            let memory = if of.device { "device" } else { "host" };
            (format!("{labels},kind={},memory=\"{memory}\"", quoted(&of.kind)), of)
        })
    });
    let kinds: Vec<_> = kinds.collect();
    let mut each = |name, help, value: fn(&Statistics) -> f64| {
        page.all(name, help, kinds.iter().map(|(labels, of)| (labels, value(of))));
    };
    each("calls_total", "Calls that succeeded.", |of| of.count as f64);
    each("call_bytes_total", "Their sizes, added up.", |of| of.bytes as f64);
    each("longest_call_seconds", "The longest of them.", |of| seconds(of.max_ns));
    page.family(
        "call_seconds",
        "summary",
        "The times of all calls so far; on a GPU, of those that were timed.",
    );
    for (labels, of) in &kinds {
        for (quantile, nanos) in [(0.5, of.p50_ns), (0.9, of.p90_ns), (0.99, of.p99_ns)] {
            let value = if of.timed > 0 { seconds(nanos) } else { f64::NAN };
            page.sample("call_seconds", &format!("{labels},quantile=\"{quantile}\""), value);
        }
        page.sample("call_seconds_sum", labels, seconds(of.total_ns));
        page.sample("call_seconds_count", labels, of.timed);
    }
    page.0
}
