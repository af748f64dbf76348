//! The receiving end of a connection. Each message goes to the buffer with its tag in the oldest open receive.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::{self, ErrorKind, IoSliceMut, Read};
use std::net::TcpStream;

use oxcl_nccl_sys::net::{MOST_REQUESTS, Object, unpack};

use crate::host::Event;
use crate::unpack::{Landing, Row};
use crate::{PREFIX, Ticket, attempt, devices, misuse};

/// One buffer of a receive.
pub struct Target {
    pub data: *mut u8,
    pub room: usize,
    pub tag: c_int,
    pub on_device: bool,
    /// The length of its message, once that is whole.
    pub got: Option<usize>,
}

struct Receive {
    ticket: Ticket,
    targets: Vec<Target>,
    /// Where a receive into GPU memory lands.
    row: Option<Row>,
    _event: Option<Event>,
}

impl Receive {
    fn is_done(&self) -> bool {
        self.targets.iter().all(|target| target.got.is_some())
    }
}

pub struct Receiver {
    socket: TcpStream,
    pub landing: Option<Landing>,
    open: VecDeque<Receive>,
    /// Receives that have ended, until the host says that it is done with them.
    lent: VecDeque<(Ticket, Option<Row>)>,
    prefix: [u8; PREFIX],
    /// How much of the current message has come, with its prefix.
    arrived: usize,
}

/// Reads at least one byte, or none if none has come.
fn read(mut socket: &TcpStream, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
    match attempt(socket.read_vectored(into))? {
        Some(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer has closed its connection")),
        read => Ok(read.unwrap_or(0)),
    }
}

impl Receiver {
    pub fn new(socket: TcpStream, landing: Option<Landing>) -> Self {
        Self {
            socket,
            landing,
            open: VecDeque::new(),
            lent: VecDeque::new(),
            prefix: [0; PREFIX],
            arrived: 0,
        }
    }

    /// The request, or null if there are too many.
    ///
    /// # Safety
    /// The targets in host memory are the plugin's to write until the request has ended.
    pub unsafe fn post(
        &mut self,
        ticket: Ticket,
        targets: Vec<Target>,
        parent: Object,
    ) -> io::Result<Object> {
        if !(1..=devices::most_grouped()).contains(&targets.len()) {
            return Err(misuse("a receive has no buffer, or more than maxRecvs"));
        }
        if self.open.len() == MOST_REQUESTS {
            return Ok(Object::default());
        }
        let mut row = None;
        if targets[0].on_device {
            let landing = self.landing.as_mut().ok_or_else(|| misuse("the host took no device handle"))?;
            let Some(free) = landing.next_row() else { return Ok(Object::default()) };
            row = Some(free);
        }
        let (request, _event) = (ticket.request(), Event::start(parent, &self.socket, true, targets[0].room));
        self.open.push_back(Receive { ticket, targets, row, _event });
        Ok(request)
    }

    /// Moves what bytes it can, and calls `report` with each length if the request has ended.
    pub fn test(&mut self, request: Object, report: impl Fn(usize, usize)) -> io::Result<()> {
        let at = self.open.iter().position(|receive| receive.ticket.request() == request);
        let at = at.ok_or_else(|| misuse("no such request"))?;
        while !self.open[at].is_done() {
            if !self.read_some()? {
                return Ok(());
            }
        }
        if let Some(Receive { ticket, targets, row, .. }) = self.open.remove(at) {
            targets.iter().filter_map(|target| target.got).enumerate().for_each(|(at, len)| report(at, len));
            self.lent.push_back((ticket, row));
        }
        Ok(())
    }

    pub fn consume(&mut self, request: Object) -> io::Result<()> {
        let at = self.lent.iter().position(|(ticket, _)| ticket.request() == request);
        let (_, row) = at.and_then(|at| self.lent.remove(at)).ok_or_else(|| misuse("no such request"))?;
        if let (Some(row), Some(landing)) = (row, &mut self.landing) {
            landing.free(row);
        }
        Ok(())
    }

    /// Takes the current message one step further. False if it has to wait.
    fn read_some(&mut self) -> io::Result<bool> {
        let Some(offset) = self.arrived.checked_sub(PREFIX) else {
            let read = read(&self.socket, &mut [IoSliceMut::new(&mut self.prefix[self.arrived..])])?;
            self.arrived += read;
            return Ok(read > 0);
        };
        let prefix = u64::from_le_bytes(self.prefix);
        let (len, tag) = (prefix as u32 as usize, (prefix >> 32) as c_int);
        let Some(receive) = self.open.iter_mut().find(|receive| !receive.is_done()) else { return Ok(false) };
        let target = receive.targets.iter_mut().find(|target| target.tag == tag && target.got.is_none());
        let target = target.ok_or_else(|| misuse("a message has a tag that its receive lacks"))?;
        if len > target.room || target.on_device && len > unpack::SLICE_BYTES {
            return Err(misuse("a message is longer than its receive"));
        }
        let mut parts = match (&mut receive.row, &mut self.landing) {
            (Some(row), Some(landing)) => match landing.pages(row, len, offset) {
                Some(pages) => pages,
                None => return Ok(false),
            },
            _ if offset == len => Vec::new(),
            // SAFETY: the range lies within the target, for which whoever posted the receive vouched.
            _ => vec![IoSliceMut::new(unsafe {
                std::slice::from_raw_parts_mut(target.data.add(offset), len - offset)
            })],
        };
        if offset == len {
            (target.got, self.arrived) = (Some(len), 0);
            return Ok(true);
        }
        let read = read(&self.socket, &mut parts)?;
        self.arrived += read;
        Ok(read > 0)
    }
}
