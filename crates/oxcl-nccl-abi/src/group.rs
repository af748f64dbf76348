//! This thread's group. Outside one, each function is a group of its own.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;

use oxcl::internal::{Batch, Progress};
use oxcl_nccl_sys::Status;

use crate::arguments::Out;
use crate::handles::Handles;
use crate::outcome::{Failure, Result, guard, misuse};

#[derive(Default)]
pub struct Group {
    pub batch: Batch,
    /// The first refusal, after which nothing in the group is done.
    refusal: Option<Failure>,
    /// Takes back each handle that was given out for work in the batch.
    recalls: Vec<Box<dyn FnOnce()>>,
}

thread_local! {
    // Apart from the group, so that it can be read while the thread or the process ends.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static OPEN: RefCell<Group> = RefCell::default();
}

impl Group {
    /// Gives C a handle now, so that another thread can abort it. It becomes null again if the group fails.
    pub fn hand_out<T>(
        &mut self,
        handles: &'static Handles<T>,
        object: std::sync::Arc<T>,
        out: Out<*mut c_void>,
    ) {
        let handle = handles.add(object);
        out.set(handle);
        self.recalls.push(Box::new(move || {
            // After an abort, the place may be gone.
            if handles.remove(handle).is_ok() {
                out.set(std::ptr::null_mut());
            }
        }));
    }

    /// Hands the batch to `finish`, unless something was refused. Only a success that `keeps` them leaves handles.
    fn finish<T>(self, keeps: bool, finish: impl FnOnce(Batch) -> Result<T>) -> Result<T> {
        let outcome = self.refusal.map_or_else(|| finish(self.batch), Err);
        if outcome.is_err() || !keeps {
            self.recalls.into_iter().for_each(|recall| recall());
        }
        outcome
    }

    pub fn run(self) -> Result<Progress> {
        self.finish(true, |batch| Ok(batch.run()?))
    }

    /// Does none of its work, and lets `look` have it.
    pub fn discard<T>(self, look: impl FnOnce(Batch) -> Result<T>) -> Result<T> {
        self.finish(false, look)
    }
}

#[inline]
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

pub fn start() {
    DEPTH.set(DEPTH.get() + 1);
}

/// Ends the innermost group, and returns the work if that was the outermost.
pub fn end() -> Result<Option<Group>> {
    let depth = DEPTH.get().checked_sub(1).ok_or_else(|| misuse("no group is open on this thread"))?;
    DEPTH.set(depth);
    Ok((depth == 0).then(|| OPEN.take()))
}

/// Runs the body of a function that can be grouped: `add` puts its work in the group.
pub fn submit(add: impl FnOnce(&mut Group) -> Result) -> Status {
    guard(|| {
        let add = |group: &mut Group| {
            add(group).inspect_err(|refusal| _ = group.refusal.get_or_insert_with(|| refusal.clone()))
        };
        if is_open() {
            return OPEN.with_borrow_mut(add).map(|()| Progress::Done);
        }
        let mut group = Group::default();
        _ = add(&mut group);
        group.run()
    })
}
