//! Internal to oxcl: traces over Thrift, and metrics for Prometheus.
