"""The comparisons of the report, each with its entrants and targets."""

from collections.abc import Callable, Sequence
from functools import partial

from bench import entrants, markdown, pytorch
from bench.comparisons import Comparison, Ratio
from bench.entrants import FLOOR, GLOO, OXCL, PLAIN_GLOO, Options
from bench.peers import MPICH, OPEN_MPI
from bench.programs import Job
from bench.results import Contest
from bench.rounds import KIB, MIB, SIZES, Entrant, hold, timed
from bench.targets import Target, slowdown, speedup

MPIS = (OPEN_MPI.name, MPICH.name)
OVER_MPI = Ratio("Better MPI / oxcl", MPIS, [OXCL])
OVER_OPEN_MPI = Ratio("Open MPI / oxcl", [OPEN_MPI.name], [OXCL])
OVER_GLOO = Ratio("Gloo / oxcl", [GLOO], [OXCL])
OVER_PLAIN_GLOO = Ratio("Untuned Gloo / oxcl", [PLAIN_GLOO], [OXCL])
OVER_FLOOR = Ratio("oxcl / bare loop", [OXCL], [FLOOR])

Peer = Callable[[Job, Sequence[int]], list[Entrant]]
ENTER_OPEN_MPI, ENTER_MPICH = partial(entrants.mpi, OPEN_MPI), partial(entrants.mpi, MPICH)


def race(job: Job, peers: Sequence[Peer], has_target: bool, options: Options) -> Contest:
    """Hold a contest between oxcl, some peers and the bare loop. One with no target is kept short."""
    sizes = [0] if job.op == "barrier" else options.sizes or (SIZES if has_target else SIZES[:-1])
    field = entrants.ours(options, job, sizes)
    for peer in peers if options.has_peers else []:
        field += peer(job, sizes)
    if has_target and options.has_floors:
        field += entrants.floors(job, sizes)
    return hold(f"{job.op}, {job.ranks} ranks on {job.transport}", field, options.rounds)


def ahead(factor: float, name: str, libraries: Sequence[str]) -> Target:
    """Ask for a geometric mean of speed-ups."""
    return Target(f"{factor:g}x {name}", libraries, SIZES, speedup, factor, is_mean=True)


def against_mpi(op: str, *targets: Target) -> Comparison:
    """Compare a call on 2 ranks with both MPIs, and with the bare loop if it has targets."""
    measure = partial(race, Job(op, 2, "shm"), [ENTER_OPEN_MPI, ENTER_MPICH], bool(targets))
    return Comparison(op, op.capitalize(), measure, [OVER_MPI, OVER_FLOOR], targets)


def crowded(ranks: int) -> Comparison:
    """Compare all-reduces of ranks that share cores."""
    measure = partial(race, Job("all-reduce", ranks, "shm"), [ENTER_OPEN_MPI], True)
    target = ahead(2, "Open MPI, yielding", [OPEN_MPI.name])
    return Comparison(
        f"ranks-{ranks}", f"All-reduce, {ranks} ranks", measure, [OVER_OPEN_MPI, OVER_FLOOR], [target]
    )


def race_types(options: Options) -> Contest:
    """Hold a contest between oxcl's all-reduces of three types."""
    job, sizes = Job("all-reduce", 2, "shm"), options.sizes or SIZES[3:]
    timers = {
        name: partial(entrants.time_oxcl, options.oxcl, job, ["--dtype", name]) for name in ("f32", *HALVES)
    }
    return hold(
        "16-bit floats", [timed(name, timer, sizes) for name, timer in timers.items()], options.rounds
    )


ALL_REDUCE = against_mpi(
    "all-reduce",
    ahead(2.3, "the better MPI", MPIS),
    Target("Ahead of it at every size", MPIS, SIZES, speedup, 1),
    Target("At most 1.15x the bare loop's time, from 64 KiB", [FLOOR], SIZES[2:], slowdown, 1.15, True),
    Target("Within 150 ns of it at 8 B", [FLOOR], [8], lambda a, b: (a - b) * 1e3, 150, True, unit=" ns"),
)
COLLECTIVES = [
    against_mpi("reduce-scatter", ahead(2.3, "the better MPI", MPIS)),
    *(
        against_mpi(
            op,
            ahead(1.5, "the better MPI", MPIS),
            Target("At most 1.1x its time at any size", MPIS, SIZES, slowdown, 1.1, True),
        )
        for op in ("all-gather", "all-to-all", "broadcast")
    ),
]
OTHER_CALLS = [against_mpi(op) for op in ("reduce", "gather", "scatter", "send-recv", "barrier")]
CROWDED = [crowded(4), crowded(8)]
TCP = Comparison(
    "tcp",
    "All-reduce over TCP",
    partial(race, Job("all-reduce", 2, "tcp"), [ENTER_OPEN_MPI, entrants.gloo], True),
    [OVER_OPEN_MPI, OVER_GLOO, OVER_PLAIN_GLOO, OVER_FLOOR],
    [ahead(1.3, "Open MPI", [OPEN_MPI.name]), ahead(3, GLOO, [GLOO])],
)
HALVES = ("bf16", "f16")
TYPES = Comparison(
    "types",
    "All-reduce by type",
    race_types,
    [Ratio(f"{name} / f32", [name], ["f32"]) for name in HALVES],
    [
        Target(
            f"{name} at most 1.3x f32's time, from 1 MiB", ["f32"], SIZES[3:], slowdown, 1.3, True, ours=name
        )
        for name in HALVES
    ],
)


def in_pytorch(ranks: int, *targets: Target) -> Comparison:
    """Compare the two backends under `dist.all_reduce`."""
    measure, goals = partial(pytorch.race, ranks), [ahead(15, GLOO, [GLOO]), *targets]
    return Comparison(
        f"pytorch-{ranks}", f"PyTorch, {ranks} ranks", measure, [OVER_GLOO, OVER_PLAIN_GLOO], goals
    )


def within_us(bound: float, size: int, row: str = OXCL) -> Target:
    """Ask for a time."""
    text = f"At most {bound:g} µs at {markdown.size(size)}{row.removeprefix(OXCL)}"
    return Target(text, [], [size], lambda ours, _: ours, bound, True, unit=" µs", ours=row)


PYTORCH = [in_pytorch(2, within_us(15, 8, OXCL + pytorch.BACK_TO_BACK)), in_pytorch(4)]


def on_gpu(processes: int, mean: float, largest: float) -> Comparison:
    """Describe a contest of `gpu/bench.py` between processes."""
    peers = [GLOO, "NCCL"]
    targets = [
        ahead(mean, "the better of Gloo and NCCL", peers),
        Target(f"{largest:g}x at 128 MiB", peers, [128 * MIB], speedup, largest),
    ]
    ratio = Ratio("Better peer / oxcl", peers, [OXCL])
    return Comparison(f"gpu-{processes}", f"GPU, {processes} processes", None, [ratio], targets)


KERNEL = ["One kernel"]
OVER_KERNEL = Ratio("oxcl / one kernel", [OXCL], KERNEL)
GPU = [
    on_gpu(2, 6, 50),
    on_gpu(4, 3, 30),
    Comparison(
        "gpu-threads",
        "GPU, 2 threads",
        None,
        [OVER_KERNEL],
        [
            Target("At most 1.25x one kernel's time at 128 MiB", KERNEL, [128 * MIB], slowdown, 1.25, True),
            within_us(15, 4 * KIB),
        ],
    ),
    Comparison("gpu-queued", "GPU, 2 threads, back to back", None, [OVER_KERNEL]),
]
