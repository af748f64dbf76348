//! The events that a Rust profiler and an NCCL plugin hear.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use oxcl::trace::profile::{Event, Handle, Kinds, Profiler, State, set_profiler};
use oxcl::{Call, Communicator, ReduceOp};
use oxcl_testkit::{Job, Suite};
use serde_json::Value;

use crate::Folder;

#[derive(Debug)]
struct Heard {
    event: Event,
    parent: Option<usize>,
    states: Vec<State>,
    stopped: bool,
}

#[derive(Default)]
struct Notes {
    wanted: Kinds,
    events: Vec<Heard>,
    /// A profiler's panic is swallowed, so it cannot assert.
    wrong: Vec<String>,
}

struct Listener(Arc<Mutex<Notes>>);

impl Profiler for Listener {
    fn kinds(&self) -> Kinds {
        self.0.lock().unwrap().wanted
    }

    fn start(&self, parent: Option<Handle>, event: &Event) -> Option<Handle> {
        let (mut notes, parent) = (self.0.lock().unwrap(), parent.map(|parent| parent.get() - 1));
        notes.events.push(Heard { event: *event, parent, states: Vec::new(), stopped: false });
        Handle::new(notes.events.len())
    }

    fn state(&self, event: Handle, state: State) {
        self.0.lock().unwrap().events[event.get() - 1].states.push(state);
    }

    fn stop(&self, event: Handle) {
        let (Notes { events, wrong, .. }, at) = (&mut *self.0.lock().unwrap(), event.get() - 1);
        if events[at].stopped || events[at].parent.is_some_and(|parent| events[parent].stopped) {
            wrong.push(format!("{:?} stopped twice, or after its parent", events[at]));
        }
        events[at].stopped = true;
    }
}

fn exchange(comm: &Communicator) {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    (0..2).for_each(|_| comm.all_reduce(&mut vec![1.0f32; 300_000][..], ReduceOp::Sum).unwrap());
    let (ours, mut theirs) = (vec![1u8; 700_000], vec![0u8; 700_000]);
    let mut group = comm.group();
    group.add(Call::send(&ours, (rank + 1) % ranks, 0));
    group.add(Call::recv(&mut theirs, (rank + ranks - 1) % ranks, 0));
    group.run().unwrap();
}

fn listens(_: &str) {
    let notes = Arc::new(Mutex::new(Notes { wanted: Kinds::ALL, ..Notes::default() }));
    let shared = notes.clone();
    set_profiler(move |subject| (subject.ranks == 3).then(|| Box::new(Listener(shared.clone())) as _));
    let comm = Communicator::from_env().unwrap();
    exchange(&comm);
    comm.subgroup(&[comm.rank()]).unwrap().barrier().unwrap();
    let traffic = comm.trace().peers;
    let first = std::mem::take(&mut *notes.lock().unwrap());
    assert_eq!(first.wrong, [""; 0]);

    let mut moved = BTreeMap::new();
    for heard in &first.events {
        assert!(heard.stopped, "{heard:?}");
        match (heard.event, heard.parent.map(|parent| first.events[parent].event), &heard.states[..]) {
            (Event::Group, None, []) | (Event::ProxyControl, None, [_, ..]) => {}
            (Event::Collective { .. } | Event::PointToPoint { .. }, Some(Event::Group), []) => {}
            (
                Event::ProxyOp { .. },
                Some(Event::Collective { .. } | Event::PointToPoint { .. }),
                [State::InProgress],
            ) => {}
            (
                Event::ProxyStep { step, .. },
                Some(Event::ProxyOp { peer, send, steps, chunk_bytes, .. }),
                [State::SendGpuWait, State::SendPeerWait, State::SendWait(bytes)]
                | [State::RecvWait, State::RecvFlushWait(bytes), State::RecvGpuWait],
            ) if step < steps && *bytes <= chunk_bytes => {
                *moved.entry((peer, send)).or_insert(0) += *bytes as u64
            }
            other => panic!("{other:?}"),
        }
    }
    let counted = traffic
        .iter()
        .flat_map(|peer| [((peer.rank, false), peer.received_bytes), ((peer.rank, true), peer.sent_bytes)]);
    assert_eq!(moved, counted.filter(|(_, bytes)| *bytes > 0).collect());
    let of_kind = |kind| first.events.iter().filter(move |heard| heard.event.kind() == kind);
    let announced = of_kind(Kinds::PROXY_OP)
        .map(|op| if let Event::ProxyOp { steps, .. } = op.event { steps } else { 0 });
    assert_eq!(announced.sum::<u64>(), of_kind(Kinds::PROXY_STEP).count() as u64);
    assert_eq!(
        [Kinds::GROUP, Kinds::COLLECTIVE, Kinds::POINT_TO_POINT].map(|kind| of_kind(kind).count()),
        [3, 2, 2]
    );

    // Nothing is wanted now. Then one kind is, which brings its ancestors and no more.
    comm.barrier().unwrap();
    notes.lock().unwrap().wanted = Kinds::COLLECTIVE;
    comm.barrier().unwrap();
    comm.close().unwrap();
    let later: Vec<_> = notes.lock().unwrap().events.iter().map(|heard| heard.event).collect();
    assert!(matches!(later[..], [Event::Group, Event::Collective { number: 1, .. }]), "{later:?}");
    assert_eq!(Arc::strong_count(&notes), 2, "closing drops the profiler");
}

fn panics(_: &str) {
    struct Panicking;
    impl Profiler for Panicking {
        fn start(&self, _: Option<Handle>, _: &Event) -> Option<Handle> {
            Some(Handle::MIN)
        }
        fn stop(&self, _: Handle) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    set_profiler(|_| Some(Box::new(Panicking)));
    exchanges("");
}

fn exchanges(_: &str) {
    let comm = Communicator::from_env().unwrap();
    exchange(&comm);
    comm.split(Some(0), 0).unwrap().unwrap().close().unwrap();
    comm.close().unwrap();
}

fn beside_the_tests(library: &str) -> String {
    std::env::current_exe().unwrap().with_file_name(library).display().to_string()
}

fn with_plugin(folder: &Folder) -> Job {
    let job =
        Job::new("exchanges", 2).env("NCCL_PROFILER_PLUGIN", beside_the_tests("liboxcl_profiler_example.so"));
    job.env("NCCL_PROFILE_DUMP_FILE", folder.name() + "/events").env("NCCL_DEBUG", "INFO")
}

/// The kinds of event in one of the example's files, each with its parent's.
fn family(file: &str) -> BTreeSet<String> {
    let marks: Vec<Value> = serde_json::from_str(file).unwrap();
    let starts: BTreeMap<_, _> =
        marks.iter().filter(|mark| mark["ph"] == "b").map(|mark| (mark["id"].as_u64(), mark)).collect();
    assert_eq!(2 * starts.len(), marks.len(), "every event stops");
    let name = |mark: &Value| mark["name"].as_str().unwrap().to_owned();
    let parent = |mark: &Value| {
        starts.get(&mark["args"]["parent"].as_u64()).map_or(String::new(), |parent| name(parent))
    };
    starts.values().map(|mark| format!("{}>{}", parent(mark), name(mark))).collect()
}

fn a_plugin_hears_each_communicator_down_to_the_net_plugin() {
    let folder = Folder::new("plugin");
    let job = with_plugin(&folder).env("NCCL_NET_PLUGIN", beside_the_tests("liboxcl_net_example.so"));
    let output = job.env("OXCL_TRANSPORT", "plugin").run();
    assert!(output[1].contains(r#"profiling "world": rank 1 of 2, on 1 hosts"#), "{output:?}");
    let mut files = folder.read("json");
    files.sort_by_key(String::len);
    assert_eq!(files.len(), 4, "one for each rank of each communicator");
    let expected = ">Group >ProxyCtrl Group>AllReduce Group>CommSplit Group>Send Group>Recv AllReduce>ProxyOp \
                    CommSplit>ProxyOp Send>ProxyOp Recv>ProxyOp ProxyOp>ProxyStep ProxyStep>NetPlugin";
    assert_eq!(family(&files[3]), expected.split(' ').map(str::to_owned).collect());
    assert!(files[3].contains(r#""count":300000,"datatype":"ncclFloat32""#));
}

fn a_plugin_that_is_missing_or_fails_only_turns_profiling_off() {
    let folder = Folder::new("no-plugin");
    let output = with_plugin(&folder).env("NCCL_PROFILE_EVENT_MASK", "all").run();
    assert!(output[0].contains("init returned ncclInvalidArgument"), "{output:?}");
    let output = with_plugin(&folder).env("NCCL_PROFILER_PLUGIN", "absent").run();
    assert_eq!(output[0].matches("warning: the profiler plugin absent is missing").count(), 1, "{output:?}");
    assert_eq!(folder.read("json").len(), 0);
}

pub fn register(suite: &mut Suite) {
    suite.scenario("listens", listens);
    suite.scenario("panics", panics);
    suite.scenario("exchanges", exchanges);
    suite.test("a_profiler_hears_every_chunk_in_its_hierarchy", || _ = Job::new("listens", 3).run());
    suite.test("a_profiler_that_panics_fails_no_call", || _ = Job::new("panics", 2).run());
    suite.test(
        "a_plugin_hears_each_communicator_down_to_the_net_plugin",
        a_plugin_hears_each_communicator_down_to_the_net_plugin,
    );
    suite.test(
        "a_plugin_that_is_missing_or_fails_only_turns_profiling_off",
        a_plugin_that_is_missing_or_fails_only_turns_profiling_off,
    );
}
