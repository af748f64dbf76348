//! Tracing before there is a communicator.

use oxcl_core::settings::{self, Config};
use oxcl_engine::host_name;
use oxcl_store::Launch;
use oxcl_trace::startup::{self, Identity, Joining};

/// What the launcher's variables say about this run, alike on all its ranks.
fn run_name(launch: &Launch) -> String {
    let master = launch.master.iter().map(|(host, port)| format!("{host}:{port}"));
    let attempt = ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"].map(|name| std::env::var(name).ok());
    master.chain(launch.job.clone()).chain(attempt.into_iter().flatten()).collect::<Vec<_>>().join(" ")
}

/// Has dumps show that this process is joining as `launch` says.
pub(crate) fn begin_joining(config: &Config, launch: &Launch) -> Joining {
    startup::introduce(|| {
        // A group that makes its own start-up has its own numbers.
        let of_launcher = Launch::from_env().ok().filter(|found| found.world_size > 1);
        let own = of_launcher.as_ref().unwrap_or(launch);
        Identity {
            rank: own.rank,
            world_size: own.world_size,
            launch: run_name(own),
            host: host_name(config),
        }
    });
    Joining::begin(launch.rank, launch.world_size, config.get(&settings::NAME), host_name(config))
}
