use oxcl_core::{Error, Result};

use super::{Launch, variables};

fn read(environment: &str) -> Result<Launch> {
    let pairs: Vec<_> = environment.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
    variables::read(&|name| pairs.iter().rfind(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
}

fn place(environment: &str) -> (usize, usize, Option<usize>, String) {
    let launch = read(environment).unwrap();
    (launch.rank, launch.world_size, launch.local_rank, launch.master.unwrap().0)
}

const SRUN: &str = "SLURM_PROCID=5 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=77 \
    SLURM_STEP_ID=0 ENVIRONMENT=BATCH SLURM_JOB_NODELIST=login,n1 SLURM_STEP_NODELIST=r[2-3]n[07,09-12],x";

#[test]
fn nothing_set_is_one_rank_and_so_is_a_batch_script() {
    for environment in [
        "",
        "RANK= WORLD_SIZE= MASTER_ADDR=a",
        "SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH",
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290",
    ] {
        assert_eq!(read(environment).unwrap(), Launch::default(), "{environment}");
    }
}

#[test]
fn each_launcher_is_understood_and_the_innermost_wins() {
    let torchrun = "RANK=1 WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=[::1] MASTER_PORT=29500";
    let open_mpi =
        "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=2 PMIX_NAMESPACE=a";
    let hydra = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=3";
    for (environment, rank, size, local_rank, host) in [
        (format!("{SRUN} {open_mpi} {torchrun}"), 1, 2, 0, "::1"),
        (format!("{open_mpi} OMPI_COMM_WORLD_LOCAL_SIZE=3"), 2, 3, 2, "127.0.0.1"),
        (format!("{SRUN} {open_mpi}"), 2, 3, 2, "login"),
        (format!("{hydra} MPI_LOCALNRANKS=4 MASTER_PORT=1"), 3, 4, 3, "127.0.0.1"),
        (SRUN.to_owned(), 5, 8, 1, "r2n07"),
        (format!("{SRUN} PMI_RANK=5 PMI_SIZE=8"), 5, 8, 1, "r2n07"),
        (format!("{SRUN} RANK=5 WORLD_SIZE=8"), 5, 8, 1, "r2n07"),
        (format!("{SRUN} SLURM_STEP_NUM_NODES=1"), 5, 8, 1, "127.0.0.1"),
    ] {
        assert_eq!(place(&environment), (rank, size, Some(local_rank), host.into()), "{environment}");
    }
    assert!(!read(torchrun).unwrap().store_is_external);
    assert!(read(&format!("{torchrun} TORCHELASTIC_USE_AGENT_STORE=True")).unwrap().store_is_external);
}

#[test]
fn a_derived_port_is_the_same_within_a_job_only() {
    let meeting =
        |change: &str| read(&format!("{SRUN} {change}")).map(|launch| (launch.master, launch.job)).unwrap();
    assert_eq!(meeting(""), meeting("SLURM_PROCID=0"));
    for other in ["SLURM_JOB_ID=78", "SLURM_STEP_ID=1"] {
        assert!(meeting("").0 != meeting(other).0 && meeting("").1 != meeting(other).1);
    }
    assert_eq!(meeting("MASTER_PORT=99"), (Some(("r2n07".into(), 99)), None));
}

#[test]
fn a_bad_variable_is_named() {
    for (environment, culprit) in [
        ("RANK=abc WORLD_SIZE=2", "RANK"),
        ("RANK=-1 WORLD_SIZE=2", "RANK"),
        ("RANK=2 WORLD_SIZE=2", "RANK"),
        ("WORLD_SIZE=2", "RANK"),
        ("RANK=0", "WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=99999999999", "WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=x", "LOCAL_RANK"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a:1 MASTER_PORT=1", "MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=0", "MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=65536", "MASTER_PORT"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2", "MASTER_ADDR"),
        ("PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=2 MASTER_ADDR=a", "MASTER_PORT"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_NODELIST=n[1", "MASTER_ADDR"),
    ] {
        match read(environment) {
            Err(Error::Setting { name, .. }) => assert_eq!(name, culprit, "{environment}"),
            other => panic!("{environment}: {other:?}"),
        }
    }
}

#[test]
fn addresses_are_checked() {
    for address in ["[::1]:5", "::1:5"] {
        assert_eq!(Launch::new(0, 2, address).unwrap().master, Some(("::1".into(), 5)));
    }
    for address in ["host", "::1", ":5", "host:x", "host:0", "tcp://host:5"] {
        assert!(Launch::new(0, 2, address).unwrap_err().to_string().contains(address));
    }
}
