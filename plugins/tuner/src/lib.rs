//! An example of a tuner plugin, in NCCL's v4 and v5 forms. It has real NCCL follow a tuner file as oxcl reads it.
//!
//! ```sh
//! cargo build --release -p oxcl-tuner-example
//! export NCCL_TUNER_PLUGIN=$PWD/target/release/liboxcl_tuner_example.so NCCL_TUNER_CONFIG_FILE=tuned.conf
//! ```

#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong, c_void};

use oxcl_core::Protocol;
use oxcl_core::settings::{Config, Hints};
use oxcl_nccl_sys::Status;
use oxcl_nccl_sys::plugin::{Level, Logger, say};
use oxcl_nccl_sys::tuner::{ALGORITHMS, CONSTANTS, NvlDomains, PROTOCOLS, TunerV4, TunerV5};
use oxcl_tune::{Query, Row, Table, call_of};

/// `NCCL_TUNING`, for `NCCL_DEBUG_SUBSYS`.
const TUNING: c_ulong = 0x40;

/// One communicator's state.
struct Context {
    table: Table,
    ranks: usize,
    hosts: usize,
    log: Logger,
}

/// Sets the cell of `row` to 0, which no other undercuts. False if the host lacks that cell, or has ruled it out.
fn force(row: &Row, costs: &mut [f32], protocols: usize) -> bool {
    let is_algorithm = |name: &str| match &row.switch_algorithm {
        Some(switch) => switch.replace(['_', '-'], "") == name.replace('_', ""),
        None => row.rule.algorithm.is_none_or(|algorithm| algorithm.name() == name),
    };
    let protocol = if row.ll128 { Some("ll128") } else { row.rule.protocol.map(Protocol::name) };
    let fits = |cell: usize| {
        ALGORITHMS.get(cell / protocols).is_some_and(|name| is_algorithm(name))
            && PROTOCOLS
                .get(cell % protocols)
                .is_some_and(|name| protocol.is_none_or(|wanted| wanted == *name))
    };
    let open = costs.iter_mut().enumerate().filter(|(cell, cost)| **cost >= 0.0 && fits(*cell));
    let Some((_, cheapest)) = open.min_by(|a, b| a.1.total_cmp(b.1)) else { return false };
    // A row that names no algorithm must not name one by chance: that could change the order of addition.
    if row.rule.algorithm.is_some() || row.switch_algorithm.is_some() {
        *cheapest = 0.0;
    } else {
        costs.iter_mut().enumerate().filter(|(cell, _)| !fits(*cell)).for_each(|(_, cost)| *cost = -1.0);
    }
    true
}

unsafe extern "C" fn init_v4(ranks: usize, hosts: usize, log: Logger, context: *mut *mut c_void) -> Status {
    match Config::capture(&Hints::default()).and_then(|config| Table::find(&config)) {
        Ok(table) => {
            // SAFETY: the host passes room for one pointer.
            unsafe { context.write(Box::into_raw(Box::new(Context { table, ranks, hosts, log })).cast()) };
            Status::SUCCESS
        }
        Err(error) => {
            // SAFETY: this is the host's logger.
            unsafe { say(log, Level::WARN, TUNING, c"oxcl-tuner", &error.to_string()) };
            Status::INVALID_USAGE
        }
    }
}

unsafe extern "C" fn init_v5(
    context: *mut *mut c_void,
    _communicator: u64,
    ranks: usize,
    hosts: usize,
    log: Logger,
    _domains: *mut NvlDomains,
    _constants: *mut [f64; CONSTANTS],
) -> Status {
    // SAFETY: these arguments mean the same in both versions.
    unsafe { init_v4(ranks, hosts, log, context) }
}

unsafe extern "C" fn get_coll_info(
    context: *mut c_void,
    function: c_int,
    bytes: usize,
    pipelined: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    registered: c_int,
    channels: *mut c_int,
) -> Status {
    let Some(kind) = call_of(function) else { return Status::SUCCESS };
    // SAFETY: the context is the one that `init` made, and the host passes a flat table of this size.
    let (context, costs) = unsafe {
        (
            &*context.cast::<Context>(),
            std::slice::from_raw_parts_mut(costs, (algorithms * protocols) as usize),
        )
    };
    let mut query = Query::new(kind, bytes).ranks(context.ranks, context.hosts);
    (query.grouped, query.registered) = (pipelined as usize, registered != 0);
    let mut rows =
        context.table.rows.iter().filter(|row| row.rule.kind == kind && row.rule.misfit(&query).is_none());
    if let Some(row) = rows.find(|row| force(row, costs, protocols as usize)) {
        let message = format!("{kind} of {bytes} bytes follows {}:{}", context.table.path, row.line);
        // SAFETY: this is the host's logger, and the host passes room for the channels.
        unsafe {
            say(context.log, Level::INFO, TUNING, c"oxcl-tuner", &message);
            row.rule.channels.inspect(|&wanted| channels.write(wanted as c_int));
        }
    }
    Status::SUCCESS
}

unsafe extern "C" fn destroy(context: *mut c_void) -> Status {
    if !context.is_null() {
        // SAFETY: `init` made it from a box, and the host is done with it.
        drop(unsafe { Box::from_raw(context.cast::<Context>()) });
    }
    Status::SUCCESS
}

#[unsafe(export_name = "ncclTunerPlugin_v4")]
static V4: TunerV4 = TunerV4 {
    name: c"oxcl-example".as_ptr(),
    init: Some(init_v4),
    get_coll_info: Some(get_coll_info),
    destroy: Some(destroy),
};

#[unsafe(export_name = "ncclTunerPlugin_v5")]
static V5: TunerV5 = TunerV5 {
    name: c"oxcl-example".as_ptr(),
    init: Some(init_v5),
    get_coll_info: Some(get_coll_info),
    finalize: Some(destroy),
};
