//! Which of this host's addresses peers are told to try, best first.

use std::net::IpAddr;

use oxcl_core::settings::{self, Config};
use oxcl_core::{Error, Result};

use crate::net;

/// More addresses than this are not worth a peer's time.
const MOST: usize = 8;

/// Whether `filter`, in the form of `NCCL_SOCKET_IFNAME`, lets the interface `name` be used.
fn allows(filter: &str, name: &str) -> bool {
    let (excludes, filter) = filter.strip_prefix('^').map_or((false, filter), |rest| (true, rest));
    let (exact, filter) = filter.strip_prefix('=').map_or((false, filter), |rest| (true, rest));
    let mut entries = filter.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    excludes != entries.any(|entry| if exact { name == entry } else { name.starts_with(entry) })
}

/// This host's addresses that the interface setting allows, best first.
pub fn own_addresses(config: &Config, route_to_store: Option<IpAddr>) -> Result<Vec<IpAddr>> {
    let all = net::interfaces().map_err(|error| Error::system("list the network interfaces", &error))?;
    rank(all, config.get(&settings::INTERFACES).as_deref(), route_to_store)
}

/// Orders the allowed addresses: interfaces named in full, the route to the store, real interfaces, bridges of
/// containers, loopback.
fn rank(
    mut interfaces: Vec<(String, IpAddr)>,
    filter: Option<&str>,
    route_to_store: Option<IpAddr>,
) -> Result<Vec<IpAddr>> {
    if let Some(filter) = filter {
        let mut names: Vec<_> = interfaces.iter().map(|(name, _)| name.clone()).collect();
        interfaces.retain(|(name, _)| allows(filter, name));
        if interfaces.is_empty() {
            names.sort();
            names.dedup();
            return Err(Error::Setting {
                name: "OXCL_SOCKET_IFNAME (or NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME, GLOO_IFACE)".to_owned(),
                value: filter.to_owned(),
                problem: format!("no interface matches; this host has {}", names.join(", ")),
            });
        }
    }
    let route = route_to_store.map(|ip| ip.to_canonical());
    // To Gloo's users, `eth1` does not mean `eth10` too.
    let named = |name: &str| {
        filter
            .is_some_and(|filter| filter.trim_start_matches('=').split(',').any(|entry| entry.trim() == name))
    };
    interfaces.sort_by_key(|(name, ip)| {
        let bridge = allows("docker,br-,virbr,cni,flannel", name);
        (ip.is_loopback(), !named(name), Some(*ip) != route, bridge, ip.is_ipv6())
    });
    Ok(interfaces.into_iter().map(|(_, ip)| ip).take(MOST).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranked(filter: Option<&str>, route: Option<&str>) -> Result<String> {
        let all =
            [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth1", "10.1.0.2"), ("eth10", "10.0.0.2")];
        let all = all.map(|(name, ip)| (name.to_owned(), ip.parse().unwrap()));
        Ok(format!("{:?}", rank(all.into(), filter, route.map(|ip| ip.parse().unwrap()))?))
    }

    #[test]
    fn the_route_to_the_store_comes_first_and_loopback_last() {
        assert_eq!(
            ranked(None, Some("::ffff:10.0.0.2")).unwrap(),
            "[10.0.0.2, 10.1.0.2, 172.17.0.1, 127.0.0.1]"
        );
        assert_eq!(ranked(None, Some("127.0.0.1")).unwrap(), "[10.1.0.2, 10.0.0.2, 172.17.0.1, 127.0.0.1]");
    }

    #[test]
    fn filters_follow_nccl() {
        assert_eq!(ranked(Some("eth1"), Some("10.0.0.2")).unwrap(), "[10.1.0.2, 10.0.0.2]");
        assert_eq!(ranked(Some("=eth1, lo"), None).unwrap(), "[10.1.0.2, 127.0.0.1]");
        assert_eq!(ranked(Some("^=eth1,docker0"), None).unwrap(), "[10.0.0.2, 127.0.0.1]");
        let error = ranked(Some("ib0"), None).unwrap_err().to_string();
        assert!(error.ends_with("no interface matches; this host has docker0, eth1, eth10, lo"), "{error}");
    }
}
