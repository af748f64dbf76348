//! What each launcher's variables say about a rank and its job.

use std::ops::RangeInclusive;

use oxcl_core::{Error, MAX_RANKS, Result};
use sha2::{Digest, Sha256};

use super::Launch;
use crate::net;

/// Derived ports are below the kernel's ephemeral range and torchrun's defaults.
const DERIVED_PORTS: std::ops::Range<u16> = 20_000..29_000;
/// Slurm numbers its batch, extern and interactive steps from here up. None of them starts the job's tasks.
const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;

#[derive(PartialEq)]
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: Option<&'static str>,
}

const TORCHRUN: Launcher =
    Launcher { rank: "RANK", size: "WORLD_SIZE", local_rank: "LOCAL_RANK", local_size: None };
const OPEN_MPI: Launcher = Launcher {
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
};
const HYDRA: Launcher = Launcher {
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_rank: "MPI_LOCALRANKID",
    local_size: Some("MPI_LOCALNRANKS"),
};
const SLURM: Launcher =
    Launcher { rank: "SLURM_PROCID", size: "SLURM_NTASKS", local_rank: "SLURM_LOCALID", local_size: None };

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

pub fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Launch> {
    let variables = Variables(variable);
    let Some(launcher) = variables.launcher() else {
        return Ok(Launch {
            local_rank: variables.number("LOCAL_RANK", 0..=MAX_RANKS)?,
            ..Launch::default()
        });
    };
    let size = match variables.text("SLURM_STEP_NUM_TASKS") {
        Some(_) if launcher == &SLURM => "SLURM_STEP_NUM_TASKS",
        _ => launcher.size,
    };
    let rank = variables.number(launcher.rank, 0..=MAX_RANKS - 1)?;
    let world_size = variables.number(size, 1..=MAX_RANKS)?;
    let unset = |name, other| variables.refuse(name, format!("it must be set, because {other} is"));
    let rank = rank.ok_or_else(|| unset(launcher.rank, size))?;
    let world_size = world_size.ok_or_else(|| unset(size, launcher.rank))?;
    if rank >= world_size {
        return Err(
            variables.refuse(launcher.rank, format!("expected a rank below {size}, which is {world_size}"))
        );
    }
    // srun sets PMI's variables too if asked, and a script may copy its own into RANK and WORLD_SIZE.
    let by_srun = launcher == &SLURM
        || (variables.is(SLURM.rank, rank) && variables.is("SLURM_STEP_NUM_TASKS", world_size));
    let local_ranks =
        ["LOCAL_RANK", launcher.local_rank].into_iter().chain(by_srun.then_some(SLURM.local_rank));
    let local_rank = local_ranks.filter_map(|name| variables.number(name, 0..=MAX_RANKS).transpose()).next();
    let store_is_external = variables.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True");
    let mut launch = Launch {
        rank,
        world_size,
        local_rank: local_rank.transpose()?,
        store_is_external,
        on_one_host: store_is_external && variables.is("LOCAL_WORLD_SIZE", world_size),
        ..Launch::default()
    };

    let host = variables.text("MASTER_ADDR").map(|host| net::bare(&host).to_owned());
    if host.as_ref().is_some_and(|host| !net::is_host(host)) {
        return Err(
            variables.refuse("MASTER_ADDR", "expected a host name or an address, with no port".into())
        );
    }
    let port = variables.number("MASTER_PORT", usize::from(world_size > 1)..=65_535)?.map(|port| port as u16);
    if world_size == 1 {
        launch.master = host.zip(port);
        return Ok(launch);
    }
    let needed = |name, what| variables.refuse(name, format!("a job of {world_size} ranks needs it: {what}"));
    let host = host.or_else(|| variables.default_host(launcher, world_size, by_srun));
    let host = host.ok_or_else(|| needed("MASTER_ADDR", "set it to the host of rank 0"))?;
    if port.is_none() {
        launch.job = variables.job(launcher, world_size, by_srun);
    }
    let port = port.or(launch.job.as_deref().map(port_of));
    let port = port.ok_or_else(|| needed("MASTER_PORT", "set it to a free port on the host of rank 0"))?;
    Ok(Launch { master: Some((host, port)), ..launch })
}

impl Variables<'_> {
    /// Launch scripts often export a variable as empty to mean unset.
    fn text(&self, name: &str) -> Option<String> {
        (self.0)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn is(&self, name: &str, number: usize) -> bool {
        self.text(name) == Some(number.to_string())
    }

    fn refuse(&self, name: &str, problem: String) -> Error {
        Error::Setting { name: name.to_owned(), value: (self.0)(name).unwrap_or_default(), problem }
    }

    fn number(&self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let problem = || format!("expected a whole number from {} to {}", range.start(), range.end());
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.map(Some).ok_or_else(|| self.refuse(name, problem()))
    }

    /// The innermost launcher: torchrun may run under mpirun, and either under Slurm.
    fn launcher(&self) -> Option<&'static Launcher> {
        let set = |name| self.text(name).is_some();
        // A batch script has a task's variables, but is not one of the job's tasks.
        let in_task = match self.text("SLURM_STEP_ID").and_then(|step| step.parse::<u64>().ok()) {
            Some(step) => step < FIRST_SPECIAL_STEP,
            None => self.text("ENVIRONMENT").as_deref() != Some("BATCH"),
        };
        [&TORCHRUN, &OPEN_MPI, &HYDRA]
            .into_iter()
            .find(|launcher| set(launcher.rank) || set(launcher.size))
            .or((in_task && set(SLURM.rank)).then_some(&SLURM))
    }

    fn on_one_host(&self, launcher: &Launcher, world_size: usize) -> bool {
        launcher.local_size.is_some_and(|name| self.is(name, world_size))
    }

    fn default_host(&self, launcher: &Launcher, world_size: usize, by_srun: bool) -> Option<String> {
        if launcher == &TORCHRUN && !by_srun {
            return None;
        }
        // Under mpirun, the step is that of its daemons, which may leave out the first node.
        let of_step = |name| self.text(name).filter(|_| by_srun);
        let nodes = of_step("SLURM_STEP_NUM_NODES").or_else(|| of_step("SLURM_NNODES"));
        if self.on_one_host(launcher, world_size) || nodes.as_deref() == Some("1") {
            return Some("127.0.0.1".into());
        }
        let list = of_step("SLURM_STEP_NODELIST");
        first_host(&list.or_else(|| self.text("SLURM_JOB_NODELIST")).or_else(|| self.text("SLURM_NODELIST"))?)
    }

    /// A name that all ranks of this job work out alike, and that no other running job has.
    fn job(&self, launcher: &Launcher, world_size: usize, by_srun: bool) -> Option<String> {
        let slurm = self.text("SLURM_JOB_ID").map(|job| format!("slurm-{job}"));
        if launcher == &OPEN_MPI {
            let job = self.text("PMIX_NAMESPACE").or_else(|| self.text("OMPI_MCA_ess_base_jobid"));
            job.map(|job| format!("ompi-{job}")).or(slurm)
        } else if launcher == &HYDRA && self.on_one_host(launcher, world_size) {
            hydra_proxy().map(|process| format!("hydra-{process}")).or(slurm)
        } else if by_srun {
            Some(format!("{}.{}", slurm?, self.text("SLURM_STEP_ID").unwrap_or_default()))
        } else {
            slurm.filter(|_| launcher == &HYDRA)
        }
    }
}

fn port_of(job: &str) -> u16 {
    let hash = Sha256::digest(job);
    DERIVED_PORTS.start + u16::from_le_bytes([hash[0], hash[1]]) % DERIVED_PORTS.len() as u16
}

/// The first host of a Slurm list such as `rack[2-3]n[07,09-12],login`.
fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        host += plain;
        let Some(rest) = rest.strip_prefix('[') else { return Some(host).filter(|host| net::is_host(host)) };
        let (ranges, rest) = rest.split_once(']')?;
        host += ranges.split([',', '-']).next()?;
        list = rest;
    }
}

/// Hydra puts no job id in the environment, but the ranks of one host descend from one proxy process.
#[cfg(unix)]
fn hydra_proxy() -> Option<u32> {
    let status = |process: u32, field: &str| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix(field))?.trim().to_owned())
    };
    let parent = std::os::unix::process::parent_id();
    let mut ancestors =
        std::iter::successors(Some(parent), |&process| status(process, "PPid:")?.parse().ok());
    ancestors.find(|&process| status(process, "Name:").as_deref() == Some("hydra_pmi_proxy")).or(Some(parent))
}

#[cfg(not(unix))]
fn hydra_proxy() -> Option<u32> {
    None
}
