//! Settings for the Thrift and Prometheus ports.

use super::settings;

settings! { SERVING:
}
