//! Settings for how ranks find and reach each other.

use super::{parse, settings};
use crate::Transport;

settings! { NETWORK:
    /// What carries host data: `tcp` everywhere, or `shm`, which needs all ranks on one host. With `auto`,
    /// shared memory inside a host and TCP between hosts.
    shared TRANSPORT: Option<Transport> = parse::auto_or, "transport", ["OXCL_TRANSPORT"], "auto";
    /// The host that this rank counts as being on. By default, ranks share a host when they share a kernel
    /// and a network namespace.
    local HOST_ID: Option<String> = parse::text, "host_id", ["OXCL_HOST_ID"], "";
    /// The interfaces that peers may reach this rank on: a comma list of name prefixes. A leading `=` asks
    /// for exact names, and a leading `^` excludes them.
    local INTERFACES: Option<String> = parse::text, "interfaces",
        ["OXCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "GLOO_IFACE"], "";
    /// A secret that every rank must prove it knows, to our store and on every link. It is never sent.
    local SECRET: Option<String> = parse::text, "secret", ["OXCL_SECRET"], "";
}
