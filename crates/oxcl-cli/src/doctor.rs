//! `oxcl doctor`: what this build can use on this host, and why it cannot use the rest.

use std::env::consts::{ARCH, OS};
use std::fmt::Display;
use std::io::{self, Write};

use oxcl_core::settings::{self, Config, Hints};
use oxcl_core::{Algorithm, Backend, reduce};
use oxcl_cuda::Device;
use oxcl_nccl_sys::plugin::{Kind, Plugin};

use crate::Result;

/// A bad setting is an error, after the rest of the report.
pub fn report(out: &mut impl Write) -> Result {
    let profile = if cfg!(debug_assertions) { "debug (too slow to measure with)" } else { "release" };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);

    section(out, "version", [env!("CARGO_PKG_VERSION")])?;
    section(out, "build", [format!("{profile}, for {ARCH} {OS}")])?;
    section(out, "cpu", [format!("{cores} usable cores; reductions use {}", reduce::instruction_set())])?;
    section(out, "interfaces", interfaces())?;
    section(out, "cuda", cuda())?;
    section(out, "backends", backends())?;
    section(
        out,
        "algorithms",
        [Algorithm::ALL.iter().map(|each| each.name()).collect::<Vec<_>>().join(", ")],
    )?;
    let config = Config::capture(&Hints::default())?;
    section(out, "plugins", plugins(&config))?;
    section(out, "settings", changed_settings(&config))?;
    Ok(())
}

fn section(
    out: &mut impl Write,
    title: &str,
    lines: impl IntoIterator<Item = impl Display>,
) -> io::Result<()> {
    let titles = std::iter::once(title).chain(std::iter::repeat(""));
    titles.zip(lines).try_for_each(|(title, line)| writeln!(out, "{title:12}{line}"))
}

fn interfaces() -> Vec<String> {
    match if_addrs::get_if_addrs() {
        Ok(all) if all.is_empty() => vec!["none has an address".into()],
        Ok(all) => all.iter().map(|interface| format!("{} {}", interface.name, interface.ip())).collect(),
        Err(error) => vec![format!("cannot be listed: {error}")],
    }
}

fn cuda() -> Vec<String> {
    let describe = || -> oxcl_core::Result<_> {
        let (major, minor) = oxcl_cuda::version()?;
        let mut lines = vec![format!("driver for CUDA {major}.{minor}")];
        for ordinal in 0..Device::count()? {
            lines.push(format!("GPU {ordinal}: {}", Device::describe(ordinal)?));
        }
        Ok(lines)
    };
    describe().unwrap_or_else(|error| vec![error.to_string()])
}

fn backends() -> impl Iterator<Item = String> {
    Backend::ALL.iter().map(|&backend| match oxcl::availability(backend) {
        Ok(how) => format!("{backend}: available: {how}"),
        Err(error) => format!("{backend}: {error}"),
    })
}

fn plugins(config: &Config) -> [String; 3] {
    let name =
        |plugin: Option<Plugin>| plugin.map(|it| format!("{} from {} (v{})", it.name(), it.path, it.version));
    let profiler = Plugin::find(Kind::Profiler, config.get(&settings::PROFILER_PLUGIN).as_deref(), &[4]);
    [
        (Kind::Net, oxcl_transport::describe_net_plugin(config)),
        (Kind::Tuner, oxcl_tune::find_plugin(config).map(name).map_err(|error| error.to_string())),
        (Kind::Profiler, profiler.map(name).map_err(|error| error.to_string())),
    ]
    .map(|(kind, found)| {
        let none = if cfg!(target_os = "linux") { "none" } else { "none (plugins need Linux)" };
        format!("{kind}: {}", found.transpose().map_or(none.into(), |it| it.unwrap_or_else(|why| why)))
    })
}

fn changed_settings(config: &Config) -> Vec<String> {
    let changed = settings::all().filter(|spec| config.text(spec) != spec.default);
    let lines: Vec<_> = changed
        .map(|spec| {
            // People paste this report into public places.
            let value = if spec.hint == settings::SECRET.spec.hint { "(hidden)" } else { config.text(spec) };
            format!("{}={value}", spec.variables.first().unwrap_or(&spec.hint))
        })
        .collect();
    if lines.is_empty() { vec!["all at their defaults".into()] } else { lines }
}
