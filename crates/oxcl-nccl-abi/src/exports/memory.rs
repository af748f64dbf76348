//! Memory and registration
//!
//! Registration changes no result. It is passed on where calls go to NVIDIA's NCCL, and `native` needs none.
//! Tuner rules see it as regBuff. As with NCCL, a collective's buffers are registered on all ranks or on none.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use oxcl::internal::{Member, Place, with_nccl};
use oxcl::{Backend, Error};
use oxcl_core::{lock, settings};
use oxcl_cuda::{Device, Shareable, placement};
use oxcl_nccl_sys::{Comm, Nccl, Status};

use crate::arguments::Out;
use crate::group::submit;
use crate::handles::Handles;
use crate::outcome::{Result, guard, invalid, of_nccl};
use crate::rank::{RANKS, Rank, current_gpu};

/// `ncclWindow_t`
type Window = *mut c_void;

/// `NCCL_WIN_REQUIRED_ALIGNMENT`
const ALIGNMENT: usize = 4096;

enum Block {
    Host(Layout),
    Device(#[expect(dead_code, reason = "dropping it frees the memory")] Shareable),
    OfNccl(&'static Device, unsafe extern "C" fn(*mut c_void) -> Status),
}

static BLOCKS: Mutex<BTreeMap<usize, Block>> = Mutex::new(BTreeMap::new());

fn allocate(size: usize) -> Result<(*mut c_void, Block)> {
    let too_much = || Error::out_of_memory("ncclMemAlloc", size);
    let layout = Layout::from_size_align(size, ALIGNMENT).map_err(|_| too_much())?;
    let Some(gpu) = current_gpu()? else {
        // SAFETY: the size is not zero.
        let memory = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(too_much)?;
        return Ok((memory.as_ptr().cast(), Block::Host(layout)));
    };
    let (device, settings) = (Device::open(gpu)?, crate::config::settings()?);
    // Only NCCL knows what its fastest paths ask of memory.
    let may_run = settings.get(&settings::BACKEND) != Some(Backend::Native);
    let nccl =
        may_run.then(|| Nccl::load(settings.get(&settings::NCCL_LIBRARY).as_deref().map(Path::new)).ok());
    if let Some((allocate, free)) = nccl.flatten().and_then(|nccl| nccl.ncclMemAlloc.zip(nccl.ncclMemFree)) {
        let (_current, mut memory) = (device.enter()?, ptr::null_mut());
        // SAFETY: `memory` is a valid place for the answer.
        of_nccl("ncclMemAlloc", Some(unsafe { allocate(&mut memory, size) }))?;
        return Ok((memory, Block::OfNccl(device, free)));
    }
    let memory = Shareable::new(device, size)?;
    Ok((memory.address() as *mut c_void, Block::Device(memory)))
}

/// Allocates on this thread's current GPU, or on the host where there is no GPU. A size of 0 gives NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclMemAlloc(ptr: *mut *mut c_void, size: usize) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        let out = unsafe { Out::new(ptr, "ptr") }?;
        out.set(ptr::null_mut());
        if size > 0 {
            let (memory, block) = allocate(size)?;
            lock(&BLOCKS).insert(memory as usize, block);
            out.set(memory);
        }
        Ok(())
    })
}

/// Frees that memory, which nothing may be using. `ptr` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclMemFree(ptr: *mut c_void) -> Status {
    guard(|| {
        let block = lock(&BLOCKS).remove(&(ptr as usize));
        match block {
            // SAFETY: `allocate` made it so.
            Some(Block::Host(layout)) => unsafe { alloc::dealloc(ptr.cast(), layout) },
            Some(Block::OfNccl(device, free)) => {
                let _current = device.enter()?;
                // SAFETY: as above.
                of_nccl("ncclMemFree", Some(unsafe { free(ptr) }))?;
            }
            None if !ptr.is_null() => {
                return Err(invalid(format!("{ptr:p} is not from ncclMemAlloc, or was freed")));
            }
            Some(Block::Device(_)) | None => {}
        }
        Ok(())
    })
}

struct Registration {
    rank: Arc<Rank>,
    range: Range<usize>,
    /// NCCL's own handle, if it has one.
    theirs: AtomicPtr<c_void>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.rank.registered.remove(&self.range);
    }
}

static BUFFERS: Handles<Registration> = Handles::new("registration");
static WINDOWS: Handles<Registration> = Handles::new("ncclWindow_t");

pub fn forget_registrations(member: &Arc<Member>) {
    for handles in [&BUFFERS, &WINDOWS] {
        handles.remove_all(|registration| Arc::ptr_eq(&registration.rank.member, member));
    }
}

type Deregister = unsafe extern "C" fn(Comm, *mut c_void) -> Status;

impl Registration {
    fn new(comm: Comm, buffer: *mut c_void, size: usize) -> Result<Arc<Self>> {
        let rank = RANKS.get(comm)?;
        rank.member.current()?;
        if size > 0 && buffer.is_null() {
            return Err(invalid("buff is NULL"));
        }
        let end = buffer.addr().checked_add(size);
        let range = buffer.addr()
            ..end.ok_or_else(|| invalid(format!("{size} bytes at {buffer:p} are not memory")))?;
        rank.registered.add(&range);
        Ok(Arc::new(Self { rank, range, theirs: AtomicPtr::default() }))
    }

    /// Has the real NCCL `register` a buffer, if it runs this communicator's calls and can use the buffer.
    fn pass_on(
        &self,
        buffer: usize,
        register: impl FnOnce(&Nccl, Comm, *mut *mut c_void) -> Option<Status>,
    ) -> oxcl::Result<()> {
        if !placement::is_on_device(buffer as u64) {
            return Ok(());
        }
        let mut theirs = ptr::null_mut();
        let ask = |nccl: &Nccl, comm| register(nccl, comm, &raw mut theirs).unwrap_or(Status::SUCCESS);
        match with_nccl(&*self.rank.member.current()?, "registration", ask)? {
            None | Some(Status::SUCCESS) => self.theirs.store(theirs, Release),
            Some(Status(code)) => {
                return Err(Error::System {
                    message: format!("NCCL refused to register the buffer, with code {code}"),
                });
            }
        }
        Ok(())
    }

    fn end(
        handles: &Handles<Self>,
        comm: Comm,
        handle: *mut c_void,
        by: fn(&Nccl) -> Option<Deregister>,
    ) -> Status {
        guard(|| {
            let member = RANKS.get(comm)?.member.clone();
            if handle.is_null() {
                return Ok(());
            }
            if !Arc::ptr_eq(&handles.get(handle)?.rank.member, &member) {
                return Err(invalid("the buffer was registered with another communicator"));
            }
            let theirs = handles.remove(handle)?.theirs.load(Acquire);
            if theirs.is_null() {
                return Ok(());
            }
            // SAFETY: that communicator gave the handle.
            let ask =
                |nccl: &Nccl, comm| by(nccl).map_or(Status::SUCCESS, |end| unsafe { end(comm, theirs) });
            // A communicator that has failed has taken its registrations with it.
            of_nccl("deregistration", with_nccl(&*member.current()?, "deregistration", ask).unwrap_or(None))
        })
    }
}

/// Registers a buffer that many calls will use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommRegister(
    comm: Comm,
    buff: *mut c_void,
    size: usize,
    handle: *mut *mut c_void,
) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        let (out, registration) =
            (unsafe { Out::new(handle, "handle") }?, Registration::new(comm, buff, size)?);
        // SAFETY: the caller vouches for the buffer.
        registration.pass_on(buff as usize, |nccl, comm, theirs| unsafe {
            Some(nccl.ncclCommRegister?(comm, buff, size, theirs))
        })?;
        out.set(BUFFERS.add(registration));
        Ok(())
    })
}

/// Undoes that. `handle` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDeregister(comm: Comm, handle: *mut c_void) -> Status {
    Registration::end(&BUFFERS, comm, handle, |nccl| nccl.ncclCommDeregister)
}

/// Registers a buffer of every rank, for collectives. For puts and gets, see ncclWinCreate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommWindowRegister(
    comm: Comm,
    buff: *mut c_void,
    size: usize,
    win: *mut Window,
    winFlags: c_int,
) -> Status {
    submit(|group| {
        // SAFETY: the caller vouches for the place.
        let (out, registration) = (unsafe { Out::new(win, "win") }?, Registration::new(comm, buff, size)?);
        let (member, buffer) = (registration.rank.member.clone(), buff as usize);
        member.ready()?;
        group.hand_out(&WINDOWS, registration.clone(), out);
        Ok(group.batch.task(&member, Place::NOWHERE, move || {
            // SAFETY: the caller vouches for the buffer.
            registration.pass_on(buffer, |nccl, comm, theirs| unsafe {
                Some(nccl.ncclCommWindowRegister?(comm, buffer as *mut _, size, theirs, winFlags))
            })
        })?)
    })
}

/// Undoes that. `win` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommWindowDeregister(comm: Comm, win: Window) -> Status {
    Registration::end(&WINDOWS, comm, win, |nccl| nccl.ncclCommWindowDeregister)
}
