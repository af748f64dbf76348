//! Device unpack: a receive into GPU memory lands in whichever pages of a bounce buffer are free, and a row
//! of a queue tells the GPU where each belongs.
//!
//! A network card would land them on the GPU. A socket cannot, so here both are pinned host memory.

use std::io::{self, IoSliceMut};
use std::ptr::NonNull;
use std::sync::Mutex;

use oxcl_cuda::{Device, Pinned};
use oxcl_nccl_sys::net::unpack::{DEPTH, Handle, PAGE_BYTES, Page, Queue, SLICE_BYTES, VERSION};
use oxcl_nccl_sys::net::{DEVICE_UNPACK, DeviceHandle};

use crate::lock;

/// Room for the longest receive to land while the GPU gathers the one before.
const PAGES: usize = 2 * SLICE_BYTES / PAGE_BYTES;
/// The largest page size of any supported system. The driver pins whole pages.
const SYSTEM_PAGE: usize = 64 << 10;
const PAGES_PER_READ: usize = 64;

/// The memory of closed connections. It is never unpinned, since that waits for every stream of the GPU.
static SPARE: Mutex<Vec<[Area; 2]>> = Mutex::new(Vec::new());

/// Whole pages of the system's, which cost nothing until they are used.
struct Area {
    pin: Option<Pinned<()>>,
    memory: Vec<u8>,
}

impl Area {
    fn new(bytes: usize) -> Self {
        Self { pin: None, memory: vec![0; bytes.next_multiple_of(SYSTEM_PAGE) + SYSTEM_PAGE] }
    }

    fn start(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().map_addr(|address| address.next_multiple_of(SYSTEM_PAGE))
    }
}

#[repr(C)]
struct Control {
    queue: Queue,
    handle: Handle,
}

/// One receive's place in the queue, and its pages once its length is known.
pub struct Row {
    number: usize,
    pages: Option<Vec<u32>>,
}

/// One connection's queue and bounce buffer.
pub struct Landing {
    areas: Option<[Area; 2]>,
    control: *mut Control,
    bounce: *mut u8,
    head: usize,
    taken: [bool; DEPTH],
    free: Vec<u32>,
}

impl Landing {
    /// Describes itself to the host in `out`.
    pub fn new(out: &mut DeviceHandle) -> Self {
        let fresh = || [size_of::<Control>(), PAGES * PAGE_BYTES].map(Area::new);
        let mut areas = lock(&SPARE).pop().unwrap_or_else(fresh);
        let (control, bounce) = (areas[0].start().cast::<Control>(), areas[1].start());
        // SAFETY: the area is aligned, and long enough.
        let handle = unsafe {
            (*control).handle = Handle { meta: control.cast(), bounce_buf: bounce, head: 0 };
            &raw mut (*control).handle
        };
        *out = DeviceHandle {
            net_device_type: DEVICE_UNPACK,
            net_device_version: VERSION,
            handle: handle.cast(),
            size: size_of::<Handle>(),
            needs_proxy_progress: 1,
        };
        // Any odd stride visits every page, and scatters them as a card would.
        let free = (0..PAGES).map(|page| (page * 733 % PAGES) as u32).collect();
        Self { areas: Some(areas), control, bounce, head: 0, taken: [false; DEPTH], free }
    }

    /// Lets the GPU read it. This waits for the first GPU buffer, so that a host with none needs no CUDA.
    pub fn pin(&mut self, gpu: &'static Device) -> io::Result<()> {
        for area in self.areas.iter_mut().flatten().filter(|area| area.pin.is_none()) {
            let start = NonNull::new(area.start()).ok_or(io::ErrorKind::OutOfMemory)?;
            let pages = NonNull::slice_from_raw_parts(start, area.memory.len() - SYSTEM_PAGE);
            // SAFETY: they are whole pages of the area, which drops its pin first.
            let pin = unsafe { Pinned::new(gpu, pages, ()) }.map_err(io::Error::other)?;
            if pin.address() != start.as_ptr() as u64 {
                return Err(io::Error::other("this GPU has addresses of its own for host memory"));
            }
            area.pin = Some(pin);
        }
        Ok(())
    }

    /// The next receive's row, unless the GPU may still be reading it.
    pub fn next_row(&mut self) -> Option<Row> {
        let number = (self.head + 1) % DEPTH;
        if std::mem::replace(&mut self.taken[number], true) {
            return None;
        }
        self.head = number;
        Some(Row { number, pages: None })
    }

    /// Where the bytes from `offset` on of a message of `len` go. `None` until enough pages are free.
    pub fn pages(&mut self, row: &mut Row, len: usize, offset: usize) -> Option<Vec<IoSliceMut<'_>>> {
        let length = |index: usize| PAGE_BYTES.min(len - index * PAGE_BYTES);
        if row.pages.is_none() {
            let pages = self.free.split_off(self.free.len().checked_sub(len.div_ceil(PAGE_BYTES))?);
            // SAFETY: the queue lies in the first area, and nothing reads this row until its receive ends.
            unsafe {
                for (index, page) in pages.iter().enumerate() {
                    let (src_off, dst_off) = (page * PAGE_BYTES as u32, (index * PAGE_BYTES) as u64);
                    (*self.control).queue.mem[row.number][index] =
                        Page { src_off, len: length(index) as u32, dst_off };
                }
                (*self.control).queue.cnt[row.number] = pages.len() as u64;
            }
            row.pages = Some(pages);
        }
        let left = row.pages.iter().flatten().enumerate().skip(offset / PAGE_BYTES).take(PAGES_PER_READ);
        let part = |(index, &page): (usize, &u32)| {
            let start = self.bounce.wrapping_add(page as usize * PAGE_BYTES);
            // SAFETY: the page lies in the bounce buffer, and is this row's alone.
            let page = unsafe { std::slice::from_raw_parts_mut(start, length(index)) };
            IoSliceMut::new(&mut page[offset.saturating_sub(index * PAGE_BYTES)..])
        };
        Some(left.map(part).collect())
    }

    pub fn free(&mut self, row: Row) {
        self.taken[row.number] = false;
        self.free.extend(row.pages.into_iter().flatten());
    }
}

impl Drop for Landing {
    fn drop(&mut self) {
        lock(&SPARE).extend(self.areas.take().filter(|areas| areas[0].pin.is_some()));
    }
}
