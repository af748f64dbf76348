//! Stores a list of calls by columns, with each shape once and times as differences: about 30 bytes a call.

use std::collections::HashMap;
use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Call, CallState, Shape};

/// A column stops after its last entry that is not the default.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Table {
    shapes: Vec<Shape>,
    /// An index into `shapes`. This column has an entry for every call.
    shape: Vec<usize>,
    /// Less the previous call's.
    seq: Vec<i64>,
    /// Less the previous call's.
    enqueued: Vec<i64>,
    /// Less `enqueued`.
    started: Vec<Option<i64>>,
    /// Less `enqueued`.
    ended: Vec<Option<i64>>,
    gpu_ns: Vec<Option<u64>>,
    step: Vec<Option<u64>>,
    awaited: Vec<Option<usize>>,
    awaited_ns: Vec<u64>,
    /// The index and state of each call that is not done.
    unfinished: Vec<(usize, CallState)>,
}

fn column<T: Default + PartialEq>(calls: &[Call], cell: impl FnMut(&Call) -> T) -> Vec<T> {
    let mut column: Vec<_> = calls.iter().map(cell).collect();
    column.truncate(column.iter().rposition(|cell| *cell != T::default()).map_or(0, |last| last + 1));
    column
}

fn differences(calls: &[Call], value: impl Fn(&Call) -> u64) -> Vec<i64> {
    let mut previous = 0;
    column(calls, |call| value(call).wrapping_sub(std::mem::replace(&mut previous, value(call))) as i64)
}

fn cell<T: Copy + Default>(column: &[T], index: usize) -> T {
    column.get(index).copied().unwrap_or_default()
}

pub fn serialize<S: Serializer>(calls: &[Call], serializer: S) -> Result<S::Ok, S::Error> {
    let (mut shapes, mut places) = (Vec::new(), HashMap::new());
    let place = |call| {
        let Call { shape, .. } = call as &Call;
        *places.entry(shape.clone()).or_insert_with(|| {
            shapes.push(Shape::clone(shape));
            shapes.len() - 1
        })
    };
    let later = |call: &Call, time: Option<u64>| time.map(|time| time.wrapping_sub(call.enqueued) as i64);
    let states = calls.iter().map(|call| call.state).enumerate();
    let table = Table {
        shape: calls.iter().map(place).collect(),
        shapes,
        seq: differences(calls, |call| call.seq),
        enqueued: differences(calls, |call| call.enqueued),
        started: column(calls, |call| later(call, call.started)),
        ended: column(calls, |call| later(call, call.ended)),
        gpu_ns: column(calls, |call| call.gpu_ns),
        step: column(calls, |call| call.step),
        awaited: column(calls, |call| call.awaited),
        awaited_ns: column(calls, |call| call.awaited_ns),
        unfinished: states.filter(|&(_, state)| state != CallState::Done).collect(),
    };
    table.serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Call>, D::Error> {
    let table = Table::deserialize(deserializer)?;
    let shapes: Vec<_> = table.shapes.into_iter().map(Arc::new).collect();
    let (mut calls, mut seq, mut enqueued) = (Vec::with_capacity(table.shape.len()), 0u64, 0u64);
    for (index, &shape) in table.shape.iter().enumerate() {
        seq = seq.wrapping_add_signed(cell(&table.seq, index));
        enqueued = enqueued.wrapping_add_signed(cell(&table.enqueued, index));
        let later = |column| cell::<Option<i64>>(column, index).map(|by| enqueued.wrapping_add_signed(by));
        calls.push(Call {
            shape: shapes.get(shape).ok_or_else(|| Error::custom("a call has no shape"))?.clone(),
            seq,
            state: CallState::Done,
            enqueued,
            started: later(&table.started),
            ended: later(&table.ended),
            gpu_ns: cell(&table.gpu_ns, index),
            step: cell(&table.step, index),
            awaited: cell(&table.awaited, index),
            awaited_ns: cell(&table.awaited_ns, index),
        });
    }
    for (index, state) in table.unfinished {
        calls.get_mut(index).ok_or_else(|| Error::custom("a state has no call"))?.state = state;
    }
    Ok(calls)
}
