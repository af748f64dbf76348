//! Settings for the port that serves Thrift and Prometheus.

use std::net::{Ipv4Addr, SocketAddr};

use super::{parse, settings};

/// Rank 0's port, unless the setting names another. It lies below the ports that systems hand out.
const DEFAULT_PORT: u16 = 21700;

fn address(text: &str) -> Result<Option<SocketAddr>, String> {
    let (text, loopback) = (text.trim(), |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    if let Ok(on) = parse::switch(if text.is_empty() { "0" } else { text }) {
        return Ok(on.then(|| loopback(DEFAULT_PORT)));
    }
    let address = (text.parse().ok())
        .or_else(|| text.parse().ok().map(loopback))
        .or_else(|| text.parse().ok().map(|ip| SocketAddr::new(ip, DEFAULT_PORT)));
    match address {
        Some(address) if address.port() > 0 => Ok(Some(address)),
        _ => Err("expected 1, a port, an IP address, or both, such as 0.0.0.0:21700".to_owned()),
    }
}

settings! { SERVING:
    /// Serves traces and metrics, for `oxcl analyze`, Thrift clients and Prometheus. Rank r listens on the port
    /// plus r. `1` means `127.0.0.1:21700`; give a port, an IP address or both to change that.
    local SERVE: Option<SocketAddr> = address, "serve", ["OXCL_SERVE"], "0";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_explicit_address_leaves_loopback() {
        let spelt = |text| address(text).unwrap().map_or("off".to_owned(), |address| address.to_string());
        assert_eq!(
            ["0", "", "1", "9000", "0.0.0.0", "[::]:9000"].map(spelt),
            ["off", "off", "127.0.0.1:21700", "127.0.0.1:9000", "0.0.0.0:21700", "[::]:9000"]
        );
        assert!(["70000", "0.0.0.0:0", ":9000", "everywhere"].iter().all(|bad| address(bad).is_err()));
    }
}
