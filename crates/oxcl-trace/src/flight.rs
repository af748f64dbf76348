//! A rank's collectives as PyTorch's flight recorder stores them, for `torchfrtrace`: one pickle for each rank.
//!
//! Sends and receives are left out: that tool expects every rank of a group in each entry.

use oxcl_core::{CallKind, DataType};
use serde_json::{Value, json};

use crate::dump::{Call, CallState, Communicator, Dump};

/// The version of PyTorch's form that is written.
const VERSION: &str = "2.10";

/// One rank's side of a communicator.
pub struct Group<'a> {
    /// The communicator.
    pub comm: &'a Communicator,
    /// Its ranks, by their numbers in the whole job.
    pub members: Vec<usize>,
    /// Those of its collectives to write.
    pub calls: &'a [Call],
}

/// The name of the file for `rank`.
pub fn name_for(rank: usize) -> String {
    format!("rank_{rank}")
}

/// The name of the file that [`pickle`] fills.
pub fn file_name(dump: &Dump) -> String {
    name_for(dump.rank)
}

/// A process's own file. It leaves out groups whose members it cannot name by their numbers in the whole job.
pub fn pickle(dump: &Dump) -> Vec<u8> {
    let own = dump
        .communicators
        .iter()
        .filter(|comm| (comm.job_size, comm.job_rank) == (dump.world_size, dump.rank));
    let groups: Vec<_> = own
        .map(|comm| Group { comm, members: comm.members.iter().collect(), calls: &comm.collectives })
        .collect();
    // The tool lines ranks up by the number of their first record.
    let forgotten = |group: &Group| {
        group
            .comm
            .begun
            .saturating_sub(group.calls.iter().filter(|call| call.seq < group.comm.begun).count() as u64)
    };
    pickle_groups(&groups, groups.iter().map(forgotten).fold(0, u64::wrapping_add))
}

/// The file of a rank in `groups`, with its records numbered from `first_record`.
pub fn pickle_groups(groups: &[Group], first_record: u64) -> Vec<u8> {
    let mut calls: Vec<_> = groups
        .iter()
        .enumerate()
        .flat_map(|(at, group)| group.calls.iter().map(move |call| (at, call)))
        .collect();
    calls.sort_by_key(|(_, call)| call.enqueued);
    let entries = calls
        .iter()
        .enumerate()
        .map(|(index, &(at, call))| entry(&groups[at], at, call, first_record.wrapping_add(index as u64)));
    let config = groups.iter().map(|Group { comm, members, .. }| {
        (comm.id.to_string(), json!({ "name": comm.id, "desc": comm.name, "ranks": format!("{members:?}") }))
    });
    let (entries, config): (Value, Value) = (entries.collect(), config.collect());
    // Protocol 2, the value, and the end.
    let mut pickle = vec![0x80, 2];
    write(&json!({ "version": VERSION, "pg_config": config, "entries": entries }), &mut pickle);
    pickle.push(b'.');
    pickle
}

fn entry(group: &Group, group_number: usize, call: &Call, record: u64) -> Value {
    let shape = &call.shape;
    // An uneven call's count is no size.
    let part = if shape.uneven { 0 } else { shape.count };
    let whole = part.saturating_mul(group.members.len() as u64);
    let (name, input, output) = match shape.kind.parse() {
        Ok(CallKind::AllReduce | CallKind::SparseAllReduce) => ("all_reduce", part, part),
        Ok(CallKind::Broadcast) => ("broadcast", part, part),
        Ok(CallKind::Reduce) => ("reduce", part, part),
        Ok(CallKind::AllGather) => ("_all_gather_base", part, whole),
        Ok(CallKind::ReduceScatter) => ("_reduce_scatter_base", whole, part),
        Ok(CallKind::AllToAll) => ("all_to_all", whole, whole),
        Ok(CallKind::Gather) => ("gather", part, whole),
        Ok(CallKind::Scatter) => ("scatter", whole, part),
        _ => ("all_reduce_barrier", 1, 1),
    };
    let state = match call.state {
        CallState::Done => "completed",
        _ if call.started.is_some() => "started",
        _ => "scheduled",
    };
    let dtype = shape.dtype.parse().map(scalar_type).unwrap_or(&shape.dtype);
    json!({
        "record_id": record,
        "pg_id": group_number,
        "process_group": [group.comm.id, group.comm.name],
        // PyTorch counts from 1.
        "collective_seq_id": call.seq.wrapping_add(1),
        "op_id": call.seq.wrapping_add(1),
        "p2p_seq_id": 0,
        "is_p2p": false,
        // The tool knows no other prefix that fits.
        "profiling_name": format!("nccl:{name}"),
        "time_created_ns": call.enqueued,
        "time_discovered_started_ns": call.started,
        "time_discovered_completed_ns": call.ended,
        "input_sizes": [[input]],
        "output_sizes": [[output]],
        "input_dtypes": [dtype],
        "output_dtypes": [dtype],
        "state": state,
        "retired": call.state == CallState::Done,
        "frames": [],
    })
}

fn scalar_type(dtype: DataType) -> &'static str {
    match dtype {
        DataType::I8 => "Char",
        DataType::U8 => "Byte",
        DataType::I32 => "Int",
        DataType::U32 => "UInt32",
        DataType::I64 => "Long",
        DataType::U64 => "UInt64",
        DataType::F16 => "Half",
        DataType::F32 => "Float",
        DataType::F64 => "Double",
        DataType::BF16 => "BFloat16",
        DataType::F8E4M3 => "Float8_e4m3fn",
        DataType::F8E5M2 => "Float8_e5m2",
        other => other.name(),
    }
}

/// Uses only the opcodes for plain data, so loading the file runs no code. All numbers are whole and unsigned.
fn write(value: &Value, out: &mut Vec<u8>) {
    let text = |text: &str, out: &mut Vec<u8>| {
        out.push(b'X');
        out.extend((text.len() as u32).to_le_bytes().iter().chain(text.as_bytes()));
    };
    match value {
        Value::Null => out.push(b'N'),
        Value::Bool(truth) => out.push(if *truth { 0x88 } else { 0x89 }),
        Value::Number(number) => match number.as_u64().unwrap_or_default() {
            small @ ..256 => out.extend([b'K', small as u8]),
            large => out.extend([0x8a, 9].into_iter().chain(large.to_le_bytes()).chain([0])),
        },
        Value::String(string) => text(string, out),
        Value::Array(items) => {
            out.extend(b"](");
            items.iter().for_each(|item| write(item, out));
            out.push(b'e');
        }
        Value::Object(fields) => {
            out.extend(b"}(");
            for (key, item) in fields {
                text(key, out);
                write(item, out);
            }
            out.push(b'u');
        }
    }
}
