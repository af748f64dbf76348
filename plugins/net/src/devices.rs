//! The plugin's devices: one for each interface that `NCCL_SOCKET_IFNAME` allows, and then the fused ones.

use std::ffi::{CStr, CString, c_int};
use std::io;
use std::net::IpAddr;
use std::sync::{LazyLock, Mutex};

use oxcl_nccl_sys::net::{self, Fused, Properties, unpack};
use oxcl_nccl_sys::plugin::Level;

use crate::{host, lock, misuse};

/// `test` gives lengths as C ints.
pub const LONGEST: usize = 1 << 30;

struct Device {
    /// Hosts keep the pointer for as long as they like.
    name: &'static CStr,
    members: Fused,
    /// Listeners take these in turn, which spreads a fused device's connections over its interfaces.
    addresses: Vec<IpAddr>,
}

static DEVICES: Mutex<Vec<Device>> = Mutex::new(Vec::new());

/// Whether receives into GPU memory are offered. They land in a bounce buffer.
pub fn unpacks() -> bool {
    static UNPACKS: LazyLock<bool> =
        LazyLock::new(|| std::env::var("NCCL_NET_EXAMPLE_UNPACK").is_ok_and(|value| value == "1"));
    *UNPACKS
}

/// The buffers of one receive. A row of the unpack queue describes just one.
pub fn most_grouped() -> usize {
    if unpacks() { 1 } else { 8 }
}

fn allows(filter: &str, name: &str) -> bool {
    let list = filter.trim_start_matches('^');
    let matches = |entry: &str| if list.starts_with('=') { name == entry } else { name.starts_with(entry) };
    let mut entries =
        list.trim_start_matches('=').split(',').map(str::trim).filter(|entry| !entry.is_empty());
    entries.any(matches) != filter.starts_with('^')
}

fn keep(name: &str) -> &'static CStr {
    Box::leak(CString::new(name).unwrap_or_default().into_boxed_c_str())
}

pub fn discover() -> io::Result<()> {
    let mut devices = lock(&DEVICES);
    if !devices.is_empty() {
        return Ok(());
    }
    let filter = std::env::var("NCCL_SOCKET_IFNAME").ok().filter(|filter| !filter.is_empty());
    let mut interfaces = if_addrs::get_if_addrs()?;
    interfaces.retain(|at| !at.is_link_local());
    interfaces.retain(|at| filter.as_ref().map_or(at.is_loopback(), |filter| allows(filter, &at.name)));
    // Loopback reaches no other host, so it serves only where nothing else may.
    if !interfaces.iter().all(|at| at.is_loopback()) {
        interfaces.retain(|at| !at.is_loopback());
    }
    interfaces.sort_by_key(|at| (at.name.clone(), at.ip().is_ipv6()));
    interfaces.dedup_by_key(|at| at.name.clone());
    for (interface, number) in interfaces.iter().zip(0..) {
        host::say(Level::INFO, format_args!("device {number} is {} ({})", interface.name, interface.ip()));
        let members = Fused { ndevs: 1, devs: [number, 0, 0, 0] };
        devices.push(Device { name: keep(&interface.name), members, addresses: vec![interface.ip()] });
    }
    if devices.is_empty() { Err(misuse("no interface matches NCCL_SOCKET_IFNAME")) } else { Ok(()) }
}

pub fn count() -> c_int {
    lock(&DEVICES).len() as c_int
}

fn with<T>(number: c_int, action: impl FnOnce(&mut Device) -> T) -> io::Result<T> {
    lock(&DEVICES).get_mut(number as usize).map(action).ok_or_else(|| misuse("no such device"))
}

/// Where the device's next listener goes.
pub fn address(number: c_int) -> io::Result<IpAddr> {
    with(number, |device| {
        device.addresses.rotate_left(1);
        device.addresses[0]
    })
}

pub fn properties(number: c_int) -> io::Result<Properties> {
    with(number, |device| Properties {
        name: device.name.as_ptr(),
        guid: number as u64,
        ptr_support: if unpacks() { net::PTR_HOST | net::PTR_CUDA } else { net::PTR_HOST },
        speed: 10_000 * device.members.ndevs,
        max_comms: 1 << 16,
        max_recvs: most_grouped() as c_int,
        net_device_type: if unpacks() { net::DEVICE_UNPACK } else { net::DEVICE_HOST },
        net_device_version: if unpacks() { unpack::VERSION } else { 0 },
        v_props: device.members,
        max_p2p_bytes: if unpacks() { unpack::SLICE_BYTES } else { LONGEST },
        max_coll_bytes: LONGEST,
        ..Properties::default()
    })
}

pub fn fuse(members: Fused) -> io::Result<c_int> {
    let numbers = members.devs.get(..members.ndevs as usize).filter(|numbers| !numbers.is_empty());
    let (mut names, mut addresses) = (Vec::new(), Vec::new());
    for &number in numbers.ok_or_else(|| misuse("a virtual device has 1 to 4 members"))? {
        with(number, |device| {
            names.push(device.name.to_string_lossy());
            addresses.extend(&device.addresses);
        })?;
    }
    let mut devices = lock(&DEVICES);
    devices.push(Device { name: keep(&names.join("+")), members, addresses });
    Ok(devices.len() as c_int - 1)
}

#[test]
fn filters_follow_nccl() {
    let allowed = |filter| ["lo", "eth1", "eth10"].map(|name| allows(filter, name));
    assert_eq!(allowed("eth1"), [false, true, true]);
    assert_eq!(allowed("=eth1,lo"), [true, true, false]);
    assert_eq!(allowed("^=eth1"), [true, false, true]);
}
