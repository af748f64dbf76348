//! The sending end of a connection. A send has ended once the socket has taken it.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::{self, IoSlice};

use oxcl_cuda::{Device, OwnedStream};
use oxcl_nccl_sys::net::{MOST_REQUESTS, Object};
use socket2::Socket;

use crate::host::Event;
use crate::{PREFIX, Ticket, attempt, devices, misuse};

struct Send {
    ticket: Ticket,
    prefix: [u8; PREFIX],
    data: *const u8,
    len: usize,
    /// How much of the prefix and the data has gone.
    written: usize,
    /// Where `data` points, if the message came from a GPU.
    _copy: Vec<u8>,
    _event: Option<Event>,
}

impl Send {
    fn is_done(&self) -> bool {
        self.written == PREFIX + self.len
    }
}

pub struct Sender {
    socket: Socket,
    open: VecDeque<Send>,
    stream: Option<OwnedStream>,
}

impl Sender {
    pub fn new(socket: Socket) -> Self {
        Self { socket, open: VecDeque::new(), stream: None }
    }

    /// The request, or null if there are too many.
    ///
    /// # Safety
    /// The bytes are in host memory or on `gpu`, and stay as they are until the request has ended.
    pub unsafe fn post(
        &mut self,
        ticket: Ticket,
        mut data: *const u8,
        len: usize,
        tag: c_int,
        gpu: Option<&'static Device>,
        parent: Object,
    ) -> io::Result<Object> {
        if len > devices::LONGEST {
            return Err(misuse("a send is longer than maxP2pBytes"));
        }
        if self.open.len() == MOST_REQUESTS * devices::most_grouped() {
            return Ok(Object::default());
        }
        let mut copy = Vec::new();
        if let Some(gpu) = gpu {
            let stream = match &mut self.stream {
                Some(stream) => stream,
                none => none.insert(OwnedStream::urgent(gpu).map_err(io::Error::other)?),
            };
            copy.resize(len, 0);
            // SAFETY: the caller vouches for one range, and the other is new.
            unsafe { stream.copy_now(copy.as_mut_ptr() as u64, data as u64, len) }
                .map_err(io::Error::other)?;
            data = copy.as_ptr();
        }
        let prefix = (u64::from(tag as u32) << 32 | len as u64).to_le_bytes();
        let (request, _event) = (ticket.request(), Event::start(parent, &self.socket, false, len));
        self.open.push_back(Send { ticket, prefix, data, len, written: 0, _copy: copy, _event });
        Ok(request)
    }

    /// Moves what bytes it can, and calls `report` with the length if the request has ended.
    pub fn test(&mut self, request: Object, report: impl Fn(usize, usize)) -> io::Result<()> {
        let at = self.open.iter().position(|send| send.ticket.request() == request);
        let (at, outcome) = (at.ok_or_else(|| misuse("no such request"))?, self.write());
        if !self.open[at].is_done() {
            return outcome;
        }
        self.open.remove(at).into_iter().for_each(|send| report(0, send.len));
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        for send in self.open.iter_mut().filter(|send| !send.is_done()) {
            let data = match send.len {
                0 => &[],
                // SAFETY: whoever posted the send vouched for its bytes.
                len => unsafe { std::slice::from_raw_parts(send.data, len) },
            };
            let parts =
                [&send.prefix[send.written.min(PREFIX)..], &data[send.written.saturating_sub(PREFIX)..]];
            let written = self.socket.send_vectored_with_flags(&parts.map(IoSlice::new), libc::MSG_NOSIGNAL);
            send.written += attempt(written)?.unwrap_or(0);
            if !send.is_done() {
                break;
            }
        }
        Ok(())
    }
}
