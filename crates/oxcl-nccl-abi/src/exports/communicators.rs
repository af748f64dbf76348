//! Communicators

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use oxcl::internal::{Member, Place};
use oxcl::{Communicator, UniqueId as Id};
use oxcl_core::MAX_RANKS;
use oxcl_cuda::Device;
use oxcl_nccl_sys::{Comm, Config, Status, UniqueId};

use super::{extensions, memory, windows};
use crate::arguments::{Out, index, list};
use crate::config::Options;
use crate::group::{Group, submit};
use crate::outcome::{Failure, Result, Success, guard, invalid};
use crate::rank::{RANKS, Rank, current_gpu};

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// Makes the id that the ranks of one new communicator are given. This process must live until they have met.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetUniqueId(uniqueId: *mut UniqueId) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        unsafe { Out::new(uniqueId, "uniqueId") }?.set(UniqueId(Id::generate()?.to_bytes()));
        Ok(())
    })
}

/// One rank that is about to join.
struct Joiner {
    rank: usize,
    ranks: usize,
    gpu: Option<usize>,
    id: Id,
    /// An id that nobody meets at. Its store stops once somebody has been there.
    spare: Option<Id>,
}

impl Joiner {
    fn add(self, group: &mut Group, options: &Options, out: Out<Comm>) -> Result {
        let Self { rank, ranks, gpu, id, spare } = self;
        if rank >= ranks {
            return Err(invalid(format!("rank {rank} is out of range: there are {ranks} ranks")));
        }
        let spare = spare.or_else(|| (ranks == 1).then(|| id.clone()));
        let builder = Communicator::builder().rank(rank, ranks).unique_id(id);
        let builder = options.hints.iter().fold(builder, |builder, (key, value)| builder.hint(key, value));
        let member = Member::new(options.blocking, gpu, |error| _ = Failure::from(error).record());
        group.hand_out(&RANKS, Rank::new(member.clone()), out);
        Ok(group.batch.task(&member.clone(), Place::NOWHERE, move || {
            spare.iter().for_each(|id| _ = id.open_store(Duration::from_secs(1)));
            member.join(builder)
        })?)
    }
}

/// Joins as `rank` of `nranks`, on this thread's current GPU if there is any, and waits for the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRank(
    comm: *mut Comm,
    nranks: c_int,
    commId: UniqueId,
    rank: c_int,
) -> Status {
    // SAFETY: the caller vouches for the place.
    unsafe { init(comm, nranks, rank, 1, &commId, std::ptr::null()) }
}

/// The same with options. `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankConfig(
    comm: *mut Comm,
    nranks: c_int,
    commId: UniqueId,
    rank: c_int,
    config: *mut Config,
) -> Status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { init(comm, nranks, rank, 1, &commId, config) }
}

/// The same with several ids, in one order on all ranks. The ranks meet at the first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankScalable(
    comm: *mut Comm,
    nranks: c_int,
    rank: c_int,
    nId: c_int,
    commIds: *mut UniqueId,
    config: *mut Config,
) -> Status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { init(comm, nranks, rank, nId, commIds, config) }
}

unsafe fn init(
    comm: *mut Comm,
    nranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: *const UniqueId,
    config: *const Config,
) -> Status {
    submit(|group| {
        // SAFETY: the caller vouches for the pointers.
        let (out, ids, options) =
            unsafe { (Out::new(comm, "comm")?, list(ids, id_count, "commIds"), Options::read(config, true)) };
        out.set(std::ptr::null_mut());
        let (rank, ranks, ids) = (index(rank, "rank")?, index(nranks, "nranks")?, ids?);
        let spare = ids.get(rank).filter(|id| id.0 != ids[0].0).and_then(|id| Id::from_bytes(&id.0).ok());
        let joiner = Joiner { rank, ranks, gpu: current_gpu()?, id: Id::from_bytes(&ids[0].0)?, spare };
        joiner.add(group, &options?, out)
    })
}

/// Makes all `ndev` ranks of a communicator in this process, on the listed GPUs, which may repeat.
/// With a NULL list, they are the first `ndev`; where there is no GPU, the ranks take host memory only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitAll(comms: *mut Comm, ndev: c_int, devlist: *const c_int) -> Status {
    submit(|group| {
        if ndev > MAX_RANKS as c_int {
            return Err(invalid(format!("ndev is {ndev}, which is past the limit of {MAX_RANKS}")));
        }
        // SAFETY: the caller vouches for both lists.
        let (ranks, listed) =
            unsafe { (list(comms, ndev, "comms")?.len(), list(devlist, ndev, "devlist").ok()) };
        let gpu_of = |rank: usize| match (listed, Device::count()) {
            (None, Err(_)) => Ok(None),
            _ => {
                Ok(Some(Device::open(listed.map_or(Ok(rank), |gpus| index(gpus[rank], "a GPU"))?)?.ordinal()))
            }
        };
        let gpus = (0..ranks).map(gpu_of).collect::<Result<Vec<_>>>()?;
        // SAFETY: there is no structure to read.
        let (id, options) = (Id::generate_loopback()?, unsafe { Options::read(std::ptr::null(), true) }?);
        gpus.into_iter().enumerate().try_for_each(|(rank, gpu)| {
            // SAFETY: as above.
            let out = unsafe { Out::new(comms.add(rank), "comms") }?;
            Joiner { rank, ranks, gpu, id: id.clone(), spare: None }.add(group, &options, out)
        })
    })
}

/// Reads what a split and a shrink have in common. `newcomm` is NULL from here on, until there is a handle.
unsafe fn derive(
    comm: Comm,
    newcomm: *mut Comm,
    config: *const Config,
) -> Result<(Arc<Member>, Out<Comm>, Options)> {
    // SAFETY: the caller vouches for the place.
    let out = unsafe { Out::new(newcomm, "newcomm") }?;
    out.set(std::ptr::null_mut());
    let parent = RANKS.get(comm)?.member.clone();
    // SAFETY: the caller vouches for the structure.
    let options = unsafe { Options::read(config, parent.is_blocking()) }?;
    Ok((parent, out, options))
}

/// Every rank calls this. Those of one color get a new communicator, ordered by `key` and then by rank.
/// NCCL_SPLIT_NOCOLOR gets NULL. What `config` leaves unset is as in `comm`, except `blocking`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommSplit(
    comm: Comm,
    color: c_int,
    key: c_int,
    newcomm: *mut Comm,
    config: *mut Config,
) -> Status {
    submit(|group| {
        // SAFETY: the caller vouches for the pointers.
        let (parent, out, options) = unsafe { derive(comm, newcomm, config) }?;
        parent.idle()?;
        let color = (color != NO_COLOR).then(|| index(color, "color")).transpose()?.map(|color| color as u32);
        let child = color.map(|_| parent.child(options.blocking));
        child.iter().for_each(|child| group.hand_out(&RANKS, Rank::new(child.0.clone()), out));
        let member = parent.clone();
        let split = move || parent.split((color, key.into()), &options.hints, child);
        Ok(group.batch.task(&member, Place::NOWHERE, split)?)
    })
}

/// The ranks that are not excluded call this, and get a new communicator in their old order.
/// NCCL_SHRINK_ABORT revokes `comm` first. `comm` may have failed, and still has to be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommShrink(
    comm: Comm,
    excludeRanksList: *mut c_int,
    excludeRanksCount: c_int,
    newcomm: *mut Comm,
    config: *mut Config,
    shrinkFlags: c_int,
) -> Status {
    submit(|group| {
        // SAFETY: the caller vouches for the pointers.
        let ((parent, out, options), excluded) = unsafe {
            (derive(comm, newcomm, config)?, list(excludeRanksList, excludeRanksCount, "excludeRanksList"))
        };
        if shrinkFlags & !SHRINK_ABORT != 0 {
            return Err(invalid(format!("shrinkFlags is {shrinkFlags}, and must be 0 or NCCL_SHRINK_ABORT")));
        }
        let survivors = survivors(&*parent.current()?, excluded?)?;
        if shrinkFlags == SHRINK_ABORT {
            parent.revoke()?;
        }
        parent.idle()?;
        let (member, child) = (parent.clone(), parent.child(options.blocking));
        group.hand_out(&RANKS, Rank::new(child.0.clone()), out);
        Ok(group
            .batch
            .task(&member, Place::NOWHERE, move || parent.shrink(&survivors, &options.hints, child))?)
    })
}

fn survivors(comm: &Communicator, excluded: &[c_int]) -> Result<Vec<usize>> {
    let mut stays = vec![true; comm.world_size()];
    for &rank in excluded {
        let outside =
            || invalid(format!("rank {rank} is out of range: there are {} ranks", comm.world_size()));
        *stays.get_mut(rank as usize).ok_or_else(outside)? = false;
    }
    if !stays[comm.rank()] {
        return Err(invalid(format!("this rank, {}, is excluded, and must not call shrink", comm.rank())));
    }
    Ok((0..stays.len()).filter(|&rank| stays[rank]).collect())
}

/// Waits for the communicator's calls. It takes no more after this.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommFinalize(comm: Comm) -> Status {
    submit(|group| {
        let member = RANKS.get(comm)?.member.clone();
        member.ready()?;
        Ok(group.batch.task(&member.clone(), Place::NOWHERE, move || member.finalize())?)
    })
}

/// Frees the handle, and those of whatever belongs to it.
fn forget(comm: Comm, member: &Arc<Member>) {
    _ = RANKS.remove(comm);
    extensions::forget_plans(member);
    windows::forget(member);
    memory::forget_registrations(member);
}

/// Waits for the communicator's calls, and frees it with its windows and plans, even if the result is an error.
/// That is a failure that shows only now, such as a mismatch in the last call. `comm` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDestroy(comm: Comm) -> Status {
    guard(|| {
        let Some(rank) = (!comm.is_null()).then(|| RANKS.get(comm)).transpose()? else { return Ok(()) };
        let outcome = rank.member.destroy();
        forget(comm, &rank.member);
        Ok(outcome?)
    })
}

/// Ends the communicator's calls and frees it. Any thread may, while another waits in it. `comm` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(comm: Comm) -> Status {
    guard(|| {
        let Some(rank) = (!comm.is_null()).then(|| RANKS.remove(comm)).transpose()? else { return Ok(()) };
        rank.member.abort();
        forget(comm, &rank.member);
        Ok(())
    })
}

/// Ends the communicator's calls on all ranks. It can then only be split, shrunk or freed.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommRevoke(comm: Comm, revokeFlags: c_int) -> Status {
    guard(|| match revokeFlags {
        0 => Ok(RANKS.get(comm)?.member.revoke()?),
        other => Err(invalid(format!("revokeFlags is {other}, and must be 0"))),
    })
}

/// Gives ncclInProgress while a non-blocking communicator is busy, and its error once it has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommGetAsyncError(comm: Comm, asyncError: *mut Status) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        let out = unsafe { Out::new(asyncError, "asyncError") }?;
        out.set(
            RANKS
                .get(comm)?
                .member
                .poll()
                .map_or_else(|error| Failure::from(error).record(), Success::status),
        );
        Ok(())
    })
}

unsafe fn tell(comm: Comm, place: *mut c_int, fact: impl FnOnce(&Member, &Communicator) -> c_int) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        let (out, rank) = (unsafe { Out::new(place, "the place for the answer") }?, RANKS.get(comm)?);
        out.set(fact(&rank.member, &*rank.member.current()?));
        Ok(())
    })
}

/// How many ranks the communicator has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommCount(comm: Comm, count: *mut c_int) -> Status {
    // SAFETY: the caller vouches for the place.
    unsafe { tell(comm, count, |_, comm| comm.world_size() as c_int) }
}

/// This rank's number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommUserRank(comm: Comm, rank: *mut c_int) -> Status {
    // SAFETY: the caller vouches for the place.
    unsafe { tell(comm, rank, |_, comm| comm.rank() as c_int) }
}

/// This rank's GPU, or -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommCuDevice(comm: Comm, device: *mut c_int) -> Status {
    // SAFETY: the caller vouches for the place.
    unsafe { tell(comm, device, |member, _| member.gpu().map_or(-1, |gpu| gpu as c_int)) }
}
