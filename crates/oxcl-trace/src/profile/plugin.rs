//! An NCCL profiler plugin, as a [`Profiler`].

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{self, with_exposed_provenance_mut as pointer};
use std::sync::Mutex;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::settings::{self, Config};
use oxcl_core::{Algorithm, Backend, CallKind, DataType, Protocol, Signature, lock};
use oxcl_nccl_sys::plugin::{self, Kind, Plugin};
use oxcl_nccl_sys::profiler::{self as abi, Argument, Descriptor, Details, Table, state};

use super::{Event, Handle, Kinds, Profiler, State, Subject};

/// A plugin and its mask, which it may change at any time and for all communicators.
type Loaded = &'static (Plugin, AtomicI32);

/// What each name has led to. It is held around `init` and `finalize`, as NCCL's lock is.
static LOADED: Mutex<Vec<(Option<String>, Option<Loaded>)>> = Mutex::new(Vec::new());

struct Context {
    table: &'static Table,
    mask: &'static AtomicI32,
    /// The address of the plugin's own context.
    context: usize,
    rank: c_int,
    /// Plugins keep its address.
    _name: CString,
}

fn load(name: Option<&str>) -> Option<Loaded> {
    let found = Plugin::find(Kind::Profiler, name, &[4]);
    let plugin = found.inspect_err(|error| oxcl_core::warn!("{error}; going on without it")).ok()??;
    oxcl_core::info!("loaded the profiler plugin {:?} from {}", plugin.name(), plugin.path);
    Some(Box::leak(Box::new((plugin, AtomicI32::new(0)))))
}

/// A context for `subject` in the plugin that `config` names. As in NCCL, trouble only turns profiling off.
pub(super) fn attach(config: &Config, subject: &Subject) -> Option<Box<dyn Profiler>> {
    let (wanted, mut all) = (config.get(&settings::PROFILER_PLUGIN), lock(&LOADED));
    if all.iter().all(|(name, _)| *name != wanted) {
        all.push((wanted.clone(), load(wanted.as_deref())));
    }
    let (plugin, mask) = all.iter().find(|(name, _)| *name == wanted)?.1?;
    // SAFETY: only version 4 was asked for.
    let table = unsafe { plugin.table::<Table>() };
    let name = CString::new(subject.name.replace('\0', " ")).unwrap_or_default();
    let [hosts, ranks, rank] = [subject.hosts, subject.ranks, subject.rank].map(|number| number as c_int);
    let (mut context, id) = (ptr::null_mut(), subject.id.0);
    let init = table.init.ok_or_else(|| plugin.failing("it has no init")).and_then(|init| {
        // SAFETY: the mask lives for ever, and the name until after `finalize`.
        let status = unsafe {
            init(&mut context, mask.as_ptr(), name.as_ptr(), id, hosts, ranks, rank, plugin::logger())
        };
        plugin.check("init", status)
    });
    init.inspect_err(|error| oxcl_core::warn!("{error}; {:?} is not profiled", subject.name)).ok()?;
    Some(Box::new(Context { table, mask, context: context.expose_provenance(), rank, _name: name }))
}

fn function(kind: CallKind) -> &'static CStr {
    match kind {
        CallKind::AllReduce => c"AllReduce",
        CallKind::Broadcast => c"Broadcast",
        CallKind::Reduce => c"Reduce",
        CallKind::AllGather => c"AllGather",
        CallKind::ReduceScatter => c"ReduceScatter",
        CallKind::AllToAll => c"AlltoAll",
        CallKind::Gather => c"Gather",
        CallKind::Scatter => c"Scatter",
        CallKind::Barrier => c"Barrier",
        CallKind::Send => c"Send",
        CallKind::Recv => c"Recv",
        CallKind::SparseAllReduce => c"AllReduceSparseBlock",
        CallKind::Split => c"CommSplit",
        CallKind::CreateWindow => c"WinAllocate",
        CallKind::FreeWindow => c"WinFree",
        _ => c"Unknown",
    }
}

fn datatype(dtype: DataType) -> &'static CStr {
    match dtype {
        DataType::I8 => c"ncclInt8",
        DataType::U8 => c"ncclUint8",
        DataType::I32 => c"ncclInt32",
        DataType::U32 => c"ncclUint32",
        DataType::I64 => c"ncclInt64",
        DataType::U64 => c"ncclUint64",
        DataType::F16 => c"ncclFloat16",
        DataType::F32 => c"ncclFloat32",
        DataType::F64 => c"ncclFloat64",
        DataType::BF16 => c"ncclBfloat16",
        DataType::F8E4M3 => c"ncclFloat8e4m3",
        DataType::F8E5M2 => c"ncclFloat8e5m2",
        _ => c"Unknown",
    }
}

/// The algorithm and the protocol.
fn method(call: &Signature) -> [&'static CStr; 2] {
    let algorithm = match (call.backend, call.algorithm) {
        (Backend::Nccl, _) => return [c"NCCL", c"Unknown"],
        (Backend::Gloo, _) => return [c"GLOO", c"Unknown"],
        (_, Some(Algorithm::OneShot)) => c"ONE_SHOT",
        (_, Some(Algorithm::TwoShot)) => c"TWO_SHOT",
        (_, Some(Algorithm::Ring)) => c"RING",
        (_, Some(Algorithm::Tree)) => c"TREE",
        (_, Some(Algorithm::HalvingDoubling)) => c"HALVING_DOUBLING",
        (_, Some(Algorithm::Pat)) => c"PAT",
        (_, Some(Algorithm::TwoLevel)) => c"TWO_LEVEL",
        _ => c"Unknown",
    };
    [algorithm, if call.protocol == Protocol::LowLatency { c"LL" } else { c"SIMPLE" }]
}

fn int(number: impl TryInto<c_int>) -> c_int {
    number.try_into().unwrap_or(c_int::MAX)
}

fn details(event: &Event) -> Details {
    let mut details = Details { bytes: [0; _] };
    match *event {
        Event::Collective { call, number, input, output, threads } => {
            let [algorithm, protocol] = method(&call).map(CStr::as_ptr);
            details.coll = abi::Coll {
                seq: number,
                func: function(call.kind).as_ptr(),
                input: pointer(input),
                output: pointer(output),
                count: if call.uneven { 0 } else { call.count as usize },
                root: int(call.root),
                datatype: datatype(call.dtype).as_ptr(),
                // Plugins index their own arrays by it.
                channels: call.channels.clamp(1, 32) as u8,
                warps: (threads / 32) as u8,
                algorithm,
                protocol,
            };
        }
        Event::PointToPoint { call, buffer } => {
            details.p2p = abi::P2p {
                func: function(call.kind).as_ptr(),
                buffer: pointer(buffer),
                datatype: datatype(call.dtype).as_ptr(),
                count: call.count as usize,
                peer: if call.root == Signature::ANY_RANK { -1 } else { int(call.root) },
                channels: 1,
            };
        }
        Event::ProxyOp { channel, peer, steps, chunk_bytes, send } => {
            let (pid, peer, steps, chunk_bytes) =
                (int(std::process::id()), int(peer), int(steps), int(chunk_bytes));
            details.proxy_op = abi::ProxyOp { pid, channel, peer, steps, chunk_bytes, is_send: send.into() };
        }
        Event::ProxyStep { step } => details.proxy_step = int(step),
        Event::Kernel { gpu_ns } => details.kernel_ch = abi::KernelCh { channel: 0, timer: gpu_ns },
        Event::Net { id, data } => details.net_plugin = abi::NetPlugin { id, data: pointer(data) },
        Event::Group | Event::ProxyControl => {}
    }
    details
}

/// What these functions return is ignored, as it is by NCCL.
impl Profiler for Context {
    fn kinds(&self) -> Kinds {
        Kinds(self.mask.load(Relaxed) as u8)
    }

    fn start(&self, parent: Option<Handle>, event: &Event) -> Option<Handle> {
        let (parent, mut handle) = (pointer(parent.map_or(0, Handle::get)), ptr::null_mut::<c_void>());
        let mut descriptor =
            Descriptor { kind: event.kind().0, parent, rank: self.rank, details: details(event) };
        // SAFETY: the context and the parent are the plugin's own, and every string lives for ever.
        _ = unsafe { self.table.start_event?(pointer(self.context), &mut handle, &mut descriptor) };
        Handle::new(handle.expose_provenance())
    }

    fn state(&self, event: Handle, state: State) {
        let mut argument = Argument { timer: 0 };
        match state {
            State::SendWait(bytes) | State::RecvFlushWait(bytes) => argument.bytes = bytes,
            State::AppendEnd(transfers) => argument.appended = int(transfers),
            State::NetUpdate(data) => argument.data = pointer(data),
            State::KernelStop(gpu_ns) => argument.timer = gpu_ns,
            _ => {}
        }
        let code = match state {
            State::InProgress => state::IN_PROGRESS,
            State::SendGpuWait => state::SEND_GPU_WAIT,
            State::SendPeerWait => state::SEND_PEER_WAIT,
            State::SendWait(_) => state::SEND_WAIT,
            State::RecvWait => state::RECV_WAIT,
            State::RecvFlushWait(_) => state::RECV_FLUSH_WAIT,
            State::RecvGpuWait => state::RECV_GPU_WAIT,
            State::Idle => state::IDLE,
            State::Active => state::ACTIVE,
            State::Sleep => state::SLEEP,
            State::Wakeup => state::WAKEUP,
            State::Append => state::APPEND,
            State::AppendEnd(_) => state::APPEND_END,
            State::NetUpdate(_) => state::NET_PLUGIN_UPDATE,
            State::KernelStop(_) => state::KERNEL_CH_STOP,
        };
        // SAFETY: the plugin gave this handle, and its event has not been stopped.
        _ = self
            .table
            .record_event_state
            .map(|record| unsafe { record(pointer(event.get()), code, &mut argument) });
    }

    fn stop(&self, event: Handle) {
        // SAFETY: the plugin gave this handle, and each event is stopped once.
        _ = self.table.stop_event.map(|stop| unsafe { stop(pointer(event.get())) });
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _alone = lock(&LOADED);
        // SAFETY: `init` gave this context, and nothing uses it afterwards.
        _ = self.table.finalize.map(|finalize| unsafe { finalize(pointer(self.context)) });
    }
}
