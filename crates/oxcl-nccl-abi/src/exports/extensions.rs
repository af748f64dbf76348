//! Extensions: sparse sums, plans, hints, the training context and dumps
//!
//! A text from ncclGetHint or a dump lasts until its thread asks for the next one of them, or ends.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;

use oxcl::SparseCall;
use oxcl::internal::{Member, RawCall};
use oxcl_nccl_sys::{Comm, CudaStream, DataType, RedOp, Status};

use crate::arguments::{Buffers, Out, data_type, optional_text, text};
use crate::group::{self, submit};
use crate::handles::Handles;
use crate::outcome::{guard, invalid, lend, misuse};
use crate::rank::RANKS;

/// Writes the sum of all ranks' blocks to every recvbuff, and zero where no rank has one. Block b of sendbuff
/// starts at element recvIndices[b]. Ranks may hold different blocks, or none. `op` must be ncclSum.
/// The indices may be on the host. This waits for the stream, and has finished when it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclAllReduceSparseBlock(
    sendbuff: *const c_void,
    recvIndices: *const i64,
    blockCount: usize,
    blockLength: usize,
    recvbuff: *mut c_void,
    recvCount: usize,
    datatype: DataType,
    op: RedOp,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    submit(|group| {
        if op != RedOp::SUM {
            return Err(invalid("a sparse all-reduce takes only ncclSum"));
        }
        let rank = RANKS.get(comm)?;
        let (member, comm) = (rank.member.clone(), rank.member.ready()?);
        let place = rank.place(&comm, (recvCount > 0).then_some(recvbuff), stream);
        let indices = recvIndices.cast();
        let [data, places] =
            [(data_type(datatype)?, place), (oxcl::DataType::I64, rank.place(&comm, Some(indices), stream))]
                .map(|(dtype, place)| Buffers { dtype, place });
        if blockCount > 0 && rank.place(&comm, Some(sendbuff), stream) != place {
            return Err(invalid("sendbuff and recvbuff must both be in host memory, or both on the GPU"));
        }
        // SAFETY: the caller vouches for the buffers.
        let call = unsafe {
            let values = data.at(sendbuff, blockCount.saturating_mul(blockLength));
            SparseCall::all_reduce(
                values,
                places.at(indices, blockCount),
                blockLength,
                data.at(recvbuff, recvCount),
            )
        };
        Ok(group.batch.task(&rank.member, place, move || member.current()?.run_sparse(call))?)
    })
}

/// `ncclPlan_t`
type Plan = *mut c_void;

static PLANS: Handles<Vec<(Arc<Member>, RawCall)>> = Handles::new("plan");

pub fn forget_plans(member: &Arc<Member>) {
    PLANS.remove_all(|calls| calls.iter().any(|(maker, _)| Arc::ptr_eq(maker, member)));
}

/// Ends the outermost group without making its collectives, sends and receives, and keeps them as a plan.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGroupPlanEnd(plan: *mut Plan) -> Status {
    guard(|| {
        let group = group::end()?.ok_or_else(|| misuse("only the outermost group can become a plan"))?;
        let calls = group.discard(|batch| Ok(batch.into_calls()?))?;
        // SAFETY: the caller vouches for the place.
        unsafe { Out::new(plan, "plan") }?.set(PLANS.add(Arc::new(calls)));
        Ok(())
    })
}

/// Makes the plan's calls as a group, on the same buffers and streams. It can be run any number of times.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclPlanRun(plan: Plan) -> Status {
    submit(|group| {
        Ok(PLANS.get(plan)?.iter().try_for_each(|(member, call)| group.batch.call(member, call.clone()))?)
    })
}

/// Frees a plan.
#[unsafe(no_mangle)]
pub extern "C" fn ncclPlanFree(plan: Plan) -> Status {
    guard(|| PLANS.remove(plan).map(drop))
}

/// Sets any of oxcl's settings, by its hint key or variable name. A NULL value removes the hint.
/// With a NULL `comm`, it is for every communicator that this process makes from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclSetHint(comm: Comm, key: *const c_char, value: *const c_char) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the strings.
        let (key, value) = unsafe { (text(key, "key")?, optional_text(value, "value")?) };
        let rank = (!comm.is_null()).then(|| RANKS.get(comm)).transpose()?;
        Ok(match (rank.map(|rank| rank.member.idle()).transpose()?, value) {
            (Some(comm), Some(value)) => comm.set_hint(key, value),
            (Some(comm), None) => comm.reset_hint(key),
            (None, Some(value)) => oxcl::hints::set(key, value),
            (None, None) => oxcl::hints::reset(key),
        }?)
    })
}

/// Gives the hint's value, or NULL if it is not set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetHint(comm: Comm, key: *const c_char, value: *mut *const c_char) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the pointers.
        let (key, out) = unsafe { (text(key, "key")?, Out::new(value, "value")?) };
        let value =
            if comm.is_null() { oxcl::hints::get(key) } else { RANKS.get(comm)?.member.current()?.hint(key) };
        out.set(value?.as_deref().map_or(ptr::null(), lend));
        Ok(())
    })
}

/// Sets the step that this process's records and errors show from now on.
#[unsafe(no_mangle)]
pub extern "C" fn ncclSetTrainingStep(step: u64) -> Status {
    guard(|| {
        oxcl::training::set_step(step);
        Ok(())
    })
}

/// Gives that step, or 0 if none was set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetTrainingStep(step: *mut u64) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        unsafe { Out::new(step, "step") }?.set(oxcl::training::current().step.unwrap_or(0));
        Ok(())
    })
}

/// Sets a field that is shown with the step. A NULL value removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclSetTrainingField(key: *const c_char, value: *const c_char) -> Status {
    // SAFETY: the caller vouches for the strings.
    guard(|| Ok(unsafe { oxcl::training::set_field(text(key, "key")?, optional_text(value, "value")?) }?))
}

/// The communicator's state and recent calls, as JSON. Any thread may ask, while another waits in it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommDump(comm: Comm, json: *mut *const c_char) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        let (out, state) = (unsafe { Out::new(json, "json") }?, RANKS.get(comm)?.member.current()?.trace());
        out.set(lend(&serde_json::to_string(&state).expect("its keys are strings")));
        Ok(())
    })
}

/// The same for the whole process, in the form that `oxcl analyze` reads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommDumpAll(json: *mut *const c_char) -> Status {
    // SAFETY: the caller vouches for the place.
    guard(|| unsafe { Out::new(json, "json") }.map(|out| out.set(lend(&oxcl::trace::dump_all().to_json()))))
}
