//! One communicator's profiler, and the events that are open in it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use oxcl_core::{CallKind, Signature, lock};

use super::{Event, Handle, Kinds, Profiler, State};

thread_local! {
    /// The groups that this thread is running.
    static GROUPS: RefCell<Vec<Span>> = const { RefCell::new(Vec::new()) };
}

/// One communicator's profiler.
pub struct Session {
    /// `None` once the communicator is closed.
    profiler: RwLock<Option<Box<dyn Profiler>>>,
    /// How many collectives of each kind there have been.
    numbers: [AtomicU64; CallKind::ALL.len()],
    /// The collectives that may yet have transfers, by number.
    calls: Mutex<VecDeque<(u64, Weak<Open>)>>,
}

pub(super) struct Open {
    session: Arc<Session>,
    handle: Handle,
    /// What was wanted when its call began.
    kinds: Kinds,
    /// Held until this one stops, so that the parent stops later unless it is told to.
    parent: Mutex<Option<Span>>,
    stopped: AtomicBool,
    pub children: AtomicU32,
    /// For a collective, whether it ran over links.
    used_links: AtomicBool,
}

/// An event. It stops when it is told to, or else once it has been dropped and its children have stopped.
#[derive(Clone)]
pub struct Span(pub(super) Arc<Open>);

/// A collective, until it has ended or is queued on its stream.
pub struct Enqueuing(Span);

/// While it lives, this thread's calls on one communicator are in one group.
pub struct Grouping(std::marker::PhantomData<*const ()>);

impl Session {
    pub(super) fn new(profiler: Box<dyn Profiler>) -> Arc<Self> {
        let (numbers, calls) = Default::default();
        Arc::new(Self { profiler: RwLock::new(Some(profiler)), numbers, calls })
    }

    /// A panic loses the event, because unwinding from here would free buffers that are still in use.
    fn tell<T: Default>(&self, tell: impl FnOnce(&dyn Profiler) -> T) -> T {
        let profiler = self.profiler.read().unwrap_or_else(PoisonError::into_inner);
        catch_unwind(AssertUnwindSafe(|| profiler.as_deref().map(tell))).ok().flatten().unwrap_or_default()
    }

    fn start(self: &Arc<Self>, kinds: Kinds, parent: Option<&Span>, event: Event) -> Option<Span> {
        if !kinds.call_for(event.kind()) {
            return None;
        }
        let handle = self.tell(|profiler| profiler.start(parent.map(|parent| parent.0.handle), &event))?;
        let (session, parent) = (self.clone(), Mutex::new(parent.cloned()));
        let (stopped, children, used_links) = Default::default();
        Some(Span(Arc::new(Open { session, handle, kinds, parent, stopped, children, used_links })))
    }

    fn start_root(self: &Arc<Self>, event: Event) -> Option<Span> {
        self.start(self.tell(|profiler| profiler.kinds()), None, event)
    }

    /// The group that this thread is running, or a new one.
    fn enclosing(self: &Arc<Self>) -> Option<Span> {
        let is_ours = |group: &&Span| Arc::ptr_eq(&group.0.session, self);
        let running = GROUPS.try_with(|groups| groups.borrow().iter().find(is_ours).cloned());
        running.ok().flatten().or_else(|| self.start_root(Event::Group))
    }

    /// Starts a group.
    pub fn group(self: &Arc<Self>) -> Option<Grouping> {
        let group = self.enclosing()?;
        GROUPS.try_with(|groups| groups.borrow_mut().push(group)).ok().map(|()| Grouping(Default::default()))
    }

    /// Starts a collective on the buffers at these addresses.
    pub fn collective(
        self: &Arc<Self>,
        call: Signature,
        buffers: [usize; 2],
        threads: u32,
    ) -> Option<Enqueuing> {
        let (number, [input, output]) = (self.numbers[call.kind as usize].fetch_add(1, Relaxed), buffers);
        let span = self.enclosing()?.child(Event::Collective { call, number, input, output, threads })?;
        let mut calls = lock(&self.calls);
        while calls.pop_back_if(|(_, call)| call.strong_count() == 0).is_some() {}
        while calls.pop_front_if(|(_, call)| call.strong_count() == 0).is_some() {}
        calls.push_back((call.seq, Arc::downgrade(&span.0)));
        Some(Enqueuing(span))
    }

    /// Collective `seq`, if somebody still holds it.
    pub fn call(&self, seq: u64) -> Option<Span> {
        lock(&self.calls).iter().rfind(|call| call.0 == seq)?.1.upgrade().map(Span)
    }

    /// Starts a send or a receive.
    pub fn point_to_point(self: &Arc<Self>, call: Signature, buffer: usize) -> Option<Span> {
        self.enclosing()?.child(Event::PointToPoint { call, buffer })
    }

    /// Starts an event of the thread that drives transfers, in `state`.
    pub fn control(self: &Arc<Self>, state: State) -> Option<Span> {
        self.start_root(Event::ProxyControl).inspect(|span| span.state(state))
    }

    /// Drops the profiler. It hears nothing more.
    pub fn close(&self) {
        let profiler = self.profiler.write().unwrap_or_else(PoisonError::into_inner).take();
        _ = catch_unwind(AssertUnwindSafe(|| drop(profiler)));
    }
}

impl Open {
    fn stop(&self) {
        if !self.stopped.swap(true, Relaxed) {
            self.session.tell(|profiler| profiler.stop(self.handle));
            let _parent = lock(&self.parent).take();
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Span {
    /// Whether events of `kind` are due below it.
    pub fn wants(&self, kind: Kinds) -> bool {
        self.0.kinds.call_for(kind)
    }

    pub(super) fn child(&self, event: Event) -> Option<Self> {
        self.0.session.start(self.0.kinds, Some(self), event)
    }

    /// Tells its new state.
    pub fn state(&self, state: State) {
        if !self.0.stopped.load(Relaxed) {
            self.0.session.tell(|profiler| profiler.state(self.0.handle, state));
        }
    }

    pub(super) fn stop(&self) {
        self.0.stop();
    }

    /// Notes that a collective runs over links, and so has no kernels.
    pub fn use_links(&self) {
        self.0.used_links.store(true, Relaxed);
    }

    /// Tells when a collective's kernels ran, on the GPU's clock.
    pub fn kernels(&self, started_ns: u64, ended_ns: u64) {
        if !self.0.used_links.load(Relaxed)
            && let Some(kernels) = self.child(Event::Kernel { gpu_ns: started_ns })
        {
            kernels.state(State::KernelStop(ended_ns));
        }
    }
}

impl Drop for Enqueuing {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Drop for Grouping {
    fn drop(&mut self) {
        _ = GROUPS.try_with(|groups| groups.borrow_mut().pop());
    }
}
