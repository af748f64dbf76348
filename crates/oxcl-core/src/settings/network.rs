//! Settings for how ranks find and reach each other.

use super::{parse, settings};
use crate::Transport;

fn net_devices(text: &str) -> Result<Vec<u8>, String> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(Vec::new());
    }
    let devices: Option<Vec<u8>> = text.split(',').map(|number| number.trim().parse().ok()).collect();
    devices
        .filter(|all| all.len() <= 4 && (1..all.len()).all(|at| !all[..at].contains(&all[at])))
        .ok_or_else(|| "expected up to 4 different device numbers, such as 0,1, or auto".to_owned())
}

settings! { NETWORK:
    /// What carries host data: `tcp` or a net `plugin` everywhere, or `shm`, which needs all ranks on one host.
    /// With `auto`, shared memory inside a host, and between hosts a plugin that all ranks have, or else TCP.
    shared TRANSPORT: Option<Transport> = parse::auto_or, "transport", ["OXCL_TRANSPORT"], "auto";
    /// The host that this rank counts as being on. By default, ranks share a host when they share a kernel
    /// and a network namespace.
    local HOST_ID: Option<String> = parse::text, "host_id", ["OXCL_HOST_ID"], "";
    /// The interfaces that peers may reach this rank on: a comma list of name prefixes. A leading `=` asks
    /// for exact names, and a leading `^` excludes them.
    local INTERFACES: Option<String> = parse::text, "interfaces",
        ["OXCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "GLOO_IFACE"], "";
    /// The NCCL net plugins to try, as a comma list: each a file, or the `NAME` of `libnccl-net-NAME.so`. By
    /// default `libnccl-net.so`, if it is there. `none` loads none.
    local NET_PLUGIN: Option<String> = parse::text, "net_plugin", ["NCCL_NET_PLUGIN"], "";
    /// The name of the network that a plugin must offer, in any case. NCCL's own `Socket` and `IB` mean TCP.
    local NET: Option<String> = parse::text, "net", ["NCCL_NET"], "";
    /// Which of a net plugin's devices this rank uses, as a comma list of up to 4 numbers. Several are fused
    /// into one. With `auto`, the ranks of a host take the devices in turn, and fuse the ports of one card.
    local NET_DEVICES: Vec<u8> = net_devices, "net_devices", ["OXCL_NET_DEVICES"], "auto";
    /// The traffic class, from 0 to 255, that a net plugin or NCCL is asked to give its connections.
    local TRAFFIC_CLASS: Option<usize> = parse::auto_or_number::<0, 255>, "traffic_class", ["OXCL_TRAFFIC_CLASS"], "auto";
    /// A secret that every rank must prove it knows, to our store and on every link. It is never sent.
    local SECRET: Option<String> = parse::text, "secret", ["OXCL_SECRET"], "";
}
