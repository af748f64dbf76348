//! Sends, receives and flushes.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard};

use oxcl_cuda::{Device, OwnedStream};
use oxcl_nccl_sys::Status;
use oxcl_nccl_sys::net::{MOST_REQUESTS, OPTIONAL_COMPLETION, Object, unpack};

use crate::{INNER, MODE, MOST_GROUPED, State, fails, has_context, state};

#[derive(Default)]
pub struct Request {
    pub connection: Object,
    /// The inner plugin's, until that has ended it.
    inner: Object,
    /// The buffers of a receive; none for a send or a flush.
    count: usize,
    /// Whether the host is told of the end at once.
    early: bool,
    /// Whether the host has been told, and whether it has consumed the receive.
    ended: bool,
    consumed: bool,
    /// Host memory that stands in for device memory, by the latter's address.
    shadows: Vec<(*mut u8, Vec<u8>)>,
    flushes: bool,
    /// It does not end before the host has made this many tests in all.
    due: u64,
    row: Option<usize>,
}

fn alone() -> MutexGuard<'static, ()> {
    static INSIDE: Mutex<()> = Mutex::new(());
    INSIDE.try_lock().expect("one thread at a time deals with requests")
}

unsafe fn copy(into: *mut u8, from: *const u8, bytes: usize, device_address: *mut u8) {
    let stream = OwnedStream::new(Device::holding(device_address as u64).unwrap().unwrap()).unwrap();
    stream.copy_now(into as u64, from as u64, bytes).unwrap();
}

impl State {
    /// The inner registration and address for a buffer of `request`, which must lie in its registration.
    fn place(
        &self,
        request: &mut Request,
        data: *mut u8,
        len: usize,
        registration: Object,
    ) -> (Object, *mut u8) {
        let known = self.registrations.get(&registration).expect("a buffer must be registered");
        let inside = known.range.start <= data.addr() && data.addr() + len <= known.range.end;
        assert!(inside && known.connection == request.connection, "a buffer must lie in its registration");
        if !known.shadowed {
            return (known.inner, data);
        }
        request.shadows.push((data, vec![0; len]));
        (known.inner, request.shadows.last_mut().unwrap().1.as_mut_ptr())
    }

    fn admit(&mut self, request: Request) -> Object {
        let is_open = |other: &&Request| other.connection == request.connection && !other.ended;
        let open = self.requests.values().filter(is_open).count() + 1;
        assert!(open <= MOST_REQUESTS, "a connection has too many requests");
        let most = self.counts.entry("most open requests".to_owned()).or_default();
        *most = (open as u64).max(*most);
        let number = self.number();
        self.requests.insert(number, request);
        number
    }

    /// Moves the bytes of receives that the host takes to have ended.
    unsafe fn catch_up(&mut self) {
        for request in self.requests.values_mut().filter(|request| request.early && !request.inner.is_null())
        {
            let mut done = 0;
            if INNER.test.unwrap()(request.inner, &mut done, null_mut()) == Status::SUCCESS && done != 0 {
                _ = INNER.irecv_consumed.unwrap()(request.connection, 1, std::mem::take(&mut request.inner));
            }
        }
        self.requests.retain(|_, request| !request.consumed || !request.inner.is_null());
    }
}

pub unsafe extern "C" fn isend(
    connection: Object,
    data: *mut u8,
    len: usize,
    tag: c_int,
    registration: Object,
    parent: Object,
    out: *mut Object,
) -> Status {
    let _alone = alone();
    let (mut state, mut request) = (state(), Request { connection, ..Request::default() });
    *out = null_mut();
    if fails(c"isend") {
        return Status::INTERNAL_ERROR;
    }
    if state.count("tries at sending").is_multiple_of(3) {
        return Status::SUCCESS;
    }
    assert!(len <= crate::LONGEST || !state.queues.is_empty(), "a send is longer than maxP2pBytes");
    let (registration, from) = state.place(&mut request, data, len, registration);
    if *MODE == "slow" && len == crate::LONGEST {
        request.due = state.count("tests") + 300;
    }
    if from != data {
        copy(from, data, len, data);
    }
    let status = INNER.isend.unwrap()(connection, from, len, tag, registration, parent, &mut request.inner);
    if !request.inner.is_null() {
        *out = state.admit(request);
    }
    status
}

pub unsafe extern "C" fn irecv(
    connection: Object,
    count: c_int,
    data: *mut *mut u8,
    lens: *mut usize,
    tags: *mut c_int,
    registrations: *mut Object,
    parents: *mut Object,
    out: *mut Object,
) -> Status {
    let _alone = alone();
    let (mut state, early) = (state(), *out == OPTIONAL_COMPLETION);
    assert!((*out).is_null() || early && count == 1, "a request must start as 0 or 1");
    assert!((1..=MOST_GROUPED).contains(&(count as usize)), "a receive has more buffers than maxRecvs");
    let mut request = Request { connection, count: count as usize, early, ..Request::default() };
    *out = null_mut();
    if state.count("tries at receiving").is_multiple_of(3) {
        return Status::SUCCESS;
    }
    let place = |at| state.place(&mut request, *data.add(at), *lens.add(at), *registrations.add(at));
    let (mut keys, mut into): (Vec<_>, Vec<_>) = (0..count as usize).map(place).unzip();
    let (data, inner) = (into.as_mut_ptr(), &mut request.inner);
    let status = INNER.irecv.unwrap()(connection, count, data, lens, tags, keys.as_mut_ptr(), parents, inner);
    if request.inner.is_null() {
        return status;
    }
    if let Some(queue) = state.queues.get_mut(&connection).filter(|_| !keys[0].is_null()) {
        queue.head += 1;
        request.row = Some(queue.head as usize % unpack::DEPTH);
        state.count("unpack rows");
    }
    state.count(if early { "optional completions".to_owned() } else { format!("receives of {count}") });
    *out = state.admit(request);
    status
}

pub unsafe extern "C" fn iflush(
    connection: Object,
    count: c_int,
    data: *mut *mut u8,
    _lens: *mut c_int,
    _registrations: *mut Object,
    out: *mut Object,
) -> Status {
    let _alone = alone();
    assert!(has_context(), "a flush may call the driver");
    let mut state = state();
    let is_it = |request: &&mut Request| {
        request.ended && request.shadows.first().is_some_and(|first| first.0 == *data)
    };
    let receive =
        state.requests.values_mut().find(is_it).expect("a flush follows a receive into device memory");
    assert_eq!(receive.count, count as usize, "a flush covers its receive");
    let shadows = std::mem::take(&mut receive.shadows);
    state.count("flushes");
    *out = state.admit(Request { connection, shadows, flushes: true, ..Request::default() });
    Status::SUCCESS
}

pub unsafe extern "C" fn test(number: Object, done: *mut c_int, lens: *mut c_int) -> Status {
    let _alone = alone();
    let state = &mut *state();
    let now = state.count("tests");
    state.catch_up();
    let request = state.requests.get_mut(&number).filter(|request| !request.ended);
    let request = request.expect("a request is not tested after its end");
    *done = c_int::from(now >= request.due);
    if *done == 0 {
        return Status::SUCCESS;
    }
    if request.flushes {
        request.shadows.iter().for_each(|(into, bytes)| copy(*into, bytes.as_ptr(), bytes.len(), *into));
    } else if !request.early {
        let status = INNER.test.unwrap()(request.inner, done, lens);
        if status != Status::SUCCESS || *done == 0 {
            return status;
        }
    }
    request.ended = true;
    if let Some(row) = request.row {
        let page = &mut (*state.queues[&request.connection].meta).mem[row][0];
        match MODE.as_str() {
            "stray-source" => page.src_off = u32::MAX - 100,
            "stray-target" => page.dst_off = *lens as u64,
            _ => {}
        }
    }
    if request.count == 0 {
        state.requests.remove(&number);
    } else {
        state.count("ended receives");
    }
    Status::SUCCESS
}

pub unsafe extern "C" fn irecv_consumed(connection: Object, count: c_int, number: Object) -> Status {
    let _alone = alone();
    let mut state = state();
    state.count("consumed receives");
    let request = state.requests.get_mut(&number).filter(|request| request.ended && !request.consumed);
    let request = request.expect("a receive is consumed once, after its end");
    assert_eq!(
        (request.connection, request.count),
        (connection, count as usize),
        "a receive is consumed whole"
    );
    request.consumed = true;
    if request.early {
        return Status::SUCCESS;
    }
    INNER.irecv_consumed.unwrap()(connection, count, std::mem::take(&mut request.inner))
}
