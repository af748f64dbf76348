"""Open MPI and MPICH: how each is installed and started, and the settings worth trying for it."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.programs import ROOT, Job, json_lines, run

Settings = Mapping[str, str]

PROGRAMS = ("time_mpi", "time_window")
# An MPI that spins can take minutes when ranks outnumber cores.
TIMEOUT_S = 120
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
            run([tools / "mpicc", "-O2", Path(__file__).with_name(f"{name}.c"), "-o", self.prefix / name])

    def time(self, job: Job, settings: Settings, sizes: Sequence[int]) -> list[float]:
        """Return the microseconds that one call takes at each size."""
        return self.launch("time_mpi", [job.op, *map(str, sizes)], job, settings)

    def launch(self, name: str, words: Sequence[str], job: Job, settings: Settings) -> list[float]:
        """Run one of the timing programs, and return the microseconds that it prints."""
        launcher, program = self.prefix / "bin" / "mpiexec", self.prefix / name
        command = [str(launcher), *self.flags(), "-n", str(job.ranks), str(program), *words]
        output = run(command, {**KEEP_FREED_MEMORY, **self.environment(job), **settings}, TIMEOUT_S)
        return [line["time_us"] for line in json_lines(output)]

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
        """Try copying through shared memory, a larger eager limit, and each all-reduce family."""
        found: dict[str, Settings] = {}
        if job.transport == "shm":
            found["no single copy"] = {"OMPI_MCA_smsc": "^cma,xpmem,knem"}
            found["eager to 32 KiB"] = {"OMPI_MCA_btl_sm_eager_limit": "32768"}
        if job.op == "all-reduce":
            for algorithm in ("recursive_doubling", "segmented_ring", "rabenseifner"):
                found[algorithm.replace("_", " ")] = {
                    "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
                    "OMPI_MCA_coll_tuned_allreduce_algorithm": algorithm,
                    "OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize": "131072",
                }
        return found


class Mpich(Mpi):
    """MPICH, through its own shared-memory layer, and libfabric for TCP."""

    name = "MPICH"
    package = "mpich"
    version = "5.0.2"

    def flags(self) -> list[str]:
        """Return the launcher's flags."""
        return ["-launcher", "fork", "-iface", "lo", "-bind-to", "none"]

    def environment(self, job: Job) -> Settings:
        """Choose the transport."""
        if job.transport == "shm":
            return {}
        return {
            "MPIR_CVAR_NOLOCAL": "1",
            "MPIR_CVAR_CH4_NETMOD": "ofi",
            "FI_PROVIDER": "tcp",
            "FI_TCP_IFACE": "lo",
        }

    def candidates(self, job: Job) -> dict[str, Settings]:
        """Try single copies between processes, larger cells, and the shared-memory collectives."""
        if job.transport != "shm":
            return {}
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


PEERS = (OpenMpi(), Mpich())
