//! Dumps of jobs that never ran, for sizes and clocks that real jobs here cannot have.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxcl_core::{CallKind, DataType, OpKind, Signature};
use oxcl_trace::dump::{Call, CallState, Communicator, Dump, Id, Reason, Shape, Status, VERSION};

pub const SECOND: u64 = 1_000_000_000;
const BEGAN: u64 = 1_790_000_000 * SECOND;
const WORK: u64 = 2_000_000;

pub fn host(rank: usize) -> String {
    format!("node-{:03}", rank / 8)
}

/// A job that has made `calls` sums, and is running. `late` is a rank that takes three times as long between them.
pub fn job(id: u64, ranks: usize, calls: u64, late: Option<usize>) -> Vec<Dump> {
    let shapes = [10, 14, 18, 22].map(|power| {
        let mut call = Signature::new(CallKind::AllReduce, DataType::F32, 1 << power);
        call.op = Some(OpKind::Sum);
        Arc::new(Shape::of(&call, ranks))
    });
    let (mut random, began) = (fastrand::Rng::with_seed(id), BEGAN + id * 3600 * SECOND);
    let (mut now, mut records) = (began, vec![Vec::new(); ranks]);
    for seq in 0..calls {
        let shape = &shapes[seq as usize % shapes.len()];
        let end = now + if late.is_some() { 3 * WORK } else { WORK } + 150_000 + shape.bytes / 10;
        for (rank, record) in records.iter_mut().enumerate() {
            let (mut call, start) = (
                Call::default(),
                now + if late == Some(rank) { 3 * WORK } else { WORK } + random.u64(..100_000),
            );
            (call.shape, call.seq, call.state, call.step) =
                (shape.clone(), seq, CallState::Done, Some(seq / 4));
            (call.enqueued, call.started, call.ended) =
                (start, Some(start), Some(end + random.u64(..20_000)));
            record.push(call);
        }
        now = end;
    }
    let members: oxcl_trace::dump::Members = (0..ranks).collect();
    let dump = |(rank, collectives)| {
        let (mut dump, mut comm) = (Dump::default(), Communicator::default());
        (comm.id, comm.job, comm.name, comm.status) =
            (Id(id << 56), Id(id << 56), "world".to_owned(), Status::Alive);
        (comm.rank, comm.job_rank, comm.job_size, comm.members) = (rank, rank, ranks, members.clone());
        (comm.created, comm.begun, comm.collectives) = (began, calls, collectives);
        comm.hosts = (0..ranks.ilog2())
            .map(|power| (rank + (1 << power)) % ranks)
            .map(|near| (near, host(near)))
            .collect();
        (dump.version, dump.reason, dump.rank, dump.world_size) = (VERSION, Reason::Exit, rank, ranks);
        (dump.host, dump.pid, dump.started, dump.time) = (host(rank), 1000 + rank as u32, began, now + WORK);
        dump.communicators.push(comm);
        dump
    };
    records.into_iter().enumerate().map(dump).collect()
}

/// Has all ranks but `absent` enter one more call, and lets a minute pass.
pub fn hang(dumps: &mut [Dump], absent: usize) {
    for dump in dumps {
        let comm = &mut dump.communicators[0];
        if dump.rank != absent {
            let mut call = comm.collectives[0].clone();
            (call.seq, call.state) = (comm.begun, CallState::Running);
            (call.enqueued, call.started, call.ended) = (dump.time, Some(dump.time), None);
            comm.collectives.push(call);
            comm.begun += 1;
        }
        dump.time += 60 * SECOND;
    }
}

/// Sets each host's clock off by up to 20 minutes.
pub fn skew(dumps: &mut [Dump]) {
    for dump in dumps {
        let by = fastrand::Rng::with_seed(dump.rank as u64 / 8).u64(..1200 * SECOND);
        let comm = &mut dump.communicators[0];
        let calls = comm
            .collectives
            .iter_mut()
            .flat_map(|call| [Some(&mut call.enqueued), call.started.as_mut(), call.ended.as_mut()]);
        calls
            .flatten()
            .chain([&mut dump.time, &mut dump.started, &mut comm.created])
            .for_each(|time| *time += by);
    }
}

/// Writes the dumps as ranks would, and returns their files.
pub fn write(folder: &Path, dumps: &[Dump]) -> Vec<PathBuf> {
    std::fs::create_dir_all(folder).unwrap();
    let write = |dump: &Dump| {
        let file = folder.join(format!("oxcl-{}-{}.json", dump.rank, dump.started));
        std::fs::write(&file, dump.to_json()).unwrap();
        file
    };
    dumps.iter().map(write).collect()
}
