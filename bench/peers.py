"""Open MPI and MPICH: how each is installed and started, and the settings worth trying for it."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.programs import ROOT, TIMEOUT_S, Job, build_c, run, times_of
from bench.rounds import plan

Settings = Mapping[str, str]

PROGRAMS = ("time_mpi", "time_window")
# Both libraries allocate a temporary buffer in each large call. Unless glibc keeps freed memory, every call
# faults those pages in again, which can take longer than the collective.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class Mpi(ABC):
    """An MPI library, in its makers' own build from PyPI."""

    name: str
    package: str
    version: str

    @property
    def prefix(self) -> Path:
        """The folder that holds this library alone."""
        return ROOT / "target" / "peers" / f"{self.package}-{self.version}"

    def install(self) -> None:
        """Install the library if it is missing, and build the timing programs against it."""
        tools = self.prefix / "bin"
        if not (tools / "mpicc").exists():
            print(f"installing {self.name} {self.version}", file=sys.stderr)
            run([sys.executable, "-m", "venv", self.prefix])
            run([tools / "python", "-m", "pip", "install", f"{self.package}=={self.version}"])
        for name in PROGRAMS:
            build_c([tools / "mpicc", "-O2"], f"{name}.c", self.prefix / name)

    def time(self, job: Job, settings: Settings, sizes: Sequence[int]) -> list[float]:
        """Return the microseconds that one call takes at each size."""
        return self.launch("time_mpi", plan(job, sizes), job, settings)

    def launch(self, name: str, words: Sequence[str], job: Job, settings: Settings) -> list[float]:
        """Run one of the timing programs, and return the microseconds that it prints."""
        launcher, program = self.prefix / "bin" / "mpiexec", self.prefix / name
        command = [str(launcher), *self.flags(), "-n", str(job.ranks), str(program), *words]
        return times_of(run(command, {**KEEP_FREED_MEMORY, **self.environment(job), **settings}, TIMEOUT_S))

    @abstractmethod
    def flags(self) -> list[str]:
        """Return the launcher's flags. It must not bind ranks: the timing program does that."""

    @abstractmethod
    def environment(self, job: Job) -> Settings:
        """Return the variables for every run."""

    @abstractmethod
    def candidates(self, job: Job) -> dict[str, Settings]:
        """Return named settings that may beat the default at some size."""


class OpenMpi(Mpi):
    """Open MPI, through its own shared-memory and TCP layers."""

    name = "Open MPI"
    package = "openmpi"
    version = "5.0.11"

    def flags(self) -> list[str]:
        """Return the launcher's flags."""
        return ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]

    def environment(self, job: Job) -> Settings:
        """Choose the transport, and yield only when ranks must share cores."""
        return {
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,sm" if job.transport == "shm" else "self,tcp",
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "OMPI_MCA_mpi_yield_when_idle": str(int(job.ranks > len(os.sched_getaffinity(0)))),
        }

    def candidates(self, job: Job) -> dict[str, Settings]:
        """Try copying through shared memory, larger messages, and the call's other algorithms."""
        found: dict[str, Settings] = {}
        if job.transport == "shm":
            found["no single copy"] = {"OMPI_MCA_smsc": "^cma,xpmem,knem"}
            found["eager to 32 KiB"] = {"OMPI_MCA_btl_sm_eager_limit": "32768"}
            found["eager to 32 KiB, no single copy"] = {**found["eager to 32 KiB"], **found["no single copy"]}
        else:
            limits = ("eager_limit", "rndv_eager_limit", "max_send_size")
            found["eager to 1 MiB"] = {f"OMPI_MCA_btl_tcp_{limit}": str(1025 << 10) for limit in limits}
        call, algorithms = {
            "all-reduce": ("allreduce", ["recursive_doubling", "segmented_ring", "rabenseifner"]),
            "reduce-scatter": ("reduce_scatter_block", ["recursive_halving", "butterfly"]),
            "reduce": ("reduce", ["pipeline"]),
            "broadcast": ("bcast", ["pipeline"]),
        }.get(job.op, ("", []))
        for algorithm in algorithms:
            found[algorithm.replace("_", " ")] = {
                "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
                f"OMPI_MCA_coll_tuned_{call}_algorithm": algorithm,
                f"OMPI_MCA_coll_tuned_{call}_algorithm_segmentsize": "131072",
            }
        if job.op == "all-reduce" and job.transport == "shm":
            found["segmented ring, no single copy"] = {**found["segmented ring"], **found["no single copy"]}
        return found


class Mpich(Mpi):
    """MPICH, through its own shared-memory layer."""

    name = "MPICH"
    package = "mpich"
    version = "5.0.2"

    def flags(self) -> list[str]:
        """Return the launcher's flags."""
        return ["-launcher", "fork", "-iface", "lo", "-bind-to", "none"]

    def environment(self, job: Job) -> Settings:
        """Return nothing: it is entered only on shared memory, which is its default."""
        return {}

    def candidates(self, job: Job) -> dict[str, Settings]:
        """Try single copies between processes, larger cells, and the shared-memory collectives."""
        found: dict[str, Settings] = {"single copy": {"MPIR_CVAR_CH4_CMA_ENABLE": "1"}}
        found["64 KiB cells"] = {
            "MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_CELL_SIZE": "65536",
            "MPIR_CVAR_CH4_PACK_BUFFER_SIZE": "65536",
        }
        call = {"all-reduce": "ALLREDUCE", "broadcast": "BCAST", "reduce": "REDUCE", "barrier": "BARRIER"}
        if job.op in call:
            found["release-gather"] = {
                f"MPIR_CVAR_{call[job.op]}_POSIX_INTRA_ALGORITHM": "release_gather",
                "MPIR_CVAR_ALLREDUCE_COMPOSITION": "3",
                "MPIR_CVAR_BCAST_INTRANODE_BUFFER_TOTAL_SIZE": "524288",
                "MPIR_CVAR_REDUCE_INTRANODE_BUFFER_TOTAL_SIZE": "524288",
            }
        return found


OPEN_MPI, MPICH = OpenMpi(), Mpich()
