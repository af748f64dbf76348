"""The command line of the benchmarks."""

import argparse
import re
import sys
from itertools import product
from pathlib import Path

from bench import hosts, memory, model, sparse, speed, startup, windows
from bench.peers import PEERS
from bench.programs import BenchError, Job, build_oxcl

UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def positive(text: str) -> int:
    """Parse a count."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def sizes(text: str) -> list[int]:
    """Parse sizes such as `8,4K,1M`."""
    parsed = set()
    for word in text.split(","):
        match = re.fullmatch(r"(\d+)([KMG]?)", word.upper())
        if not match:
            raise argparse.ArgumentTypeError(f"expected a size such as 8, 4K or 1M, not {word!r}")
        parsed.add(int(match[1]) * UNITS[match[2]])
    return sorted(parsed)


def layout(text: str) -> hosts.Layout:
    """Parse hosts and ranks on each, such as `2x4`."""
    match = re.fullmatch(r"([2-9]|[1-9]\d)x([1-9]\d?)", text)
    if not match:
        raise argparse.ArgumentTypeError(
            f"expected 2 to 99 hosts by ranks on each, such as 2x4, not {text!r}"
        )
    return hosts.Layout(int(match[1]), int(match[2]))


def parser() -> argparse.ArgumentParser:
    """Describe the commands."""
    root = argparse.ArgumentParser(prog="python3 -m bench", description="Benchmarks of oxcl.")
    commands = root.add_subparsers(dest="command", required=True)

    mpi = commands.add_parser("mpi", help="time oxcl, Open MPI and MPICH in alternation")
    mpi.add_argument("--op", choices=[*speed.OPS, "all"], action="append", help="default: all-reduce")
    mpi.add_argument("-n", "--ranks", type=positive, default=2)
    mpi.add_argument("--sizes", type=sizes, default="8,4K,64K,1M,16M,128M")
    mpi.add_argument("--rounds", type=positive, default=9, help="runs behind each median (default: 9)")
    mpi.add_argument(
        "--trials", type=positive, default=3, help="runs that rank each MPI's settings (default: 3)"
    )

    working = commands.add_parser("memory", help="measure the working memory of each rank")
    working.add_argument("-n", "--ranks", type=positive, default=8)
    working.add_argument("--sizes", type=sizes, default="1M,1G")

    blocks = commands.add_parser("sparse", help="time the sparse all-reduce against expanding its blocks")
    blocks.add_argument("-n", "--ranks", type=positive, default=4)
    blocks.add_argument("--sizes", type=sizes, default="64M")
    blocks.add_argument("--block-length", type=positive, default=128)
    blocks.add_argument("--density", type=float, action="append", help="default: nine, from 0.001 to 1")
    blocks.add_argument("--rounds", type=positive, default=3, help="runs behind each median (default: 3)")

    put = commands.add_parser("windows", help="time put with signal against Open MPI and memcpy")
    put.add_argument("--sizes", type=sizes, default="8,4K,64K,1M,16M")
    put.add_argument("--rounds", type=positive, default=7, help="runs behind each median (default: 7)")

    cost = commands.add_parser("model", help="compare the cost model with measured runs")
    cost.add_argument("--op", choices=model.OPS, action="append", help="default: all")
    cost.add_argument("-n", "--ranks", type=positive, action="append", help="default: 2, 4 and 8")
    cost.add_argument("--transport", choices=["shm", "tcp"], action="append", help="default: both")
    cost.add_argument("--sizes", type=sizes, default="64,16K,256K,4M")
    cost.add_argument("--rounds", type=positive, default=3, help="runs behind each median (default: 3)")

    links = commands.add_parser("hosts", help="time all-reduce between namespaces on 1 Gbit/s links")
    links.add_argument("--layout", type=layout, action="append", help="default: 2x1, 4x1 and 2x4")
    links.add_argument("--sizes", type=sizes, default="64M")
    links.add_argument(
        "--time", choices=hosts.ENTRANTS, action="append", help="default: stream, f32, bf16 and sparse"
    )

    start = commands.add_parser("startup", help="time jobs that start, all-reduce and exit")
    start.add_argument("-n", "--ranks", type=positive, action="append", help="default: 8 and 128")
    start.add_argument("--rounds", type=positive, default=5)

    commands.add_parser("install", help="install Open MPI and MPICH, which some tests use too")

    for command in (mpi, working, start, blocks):
        command.add_argument("--transport", choices=["shm", "tcp"], default="shm")
    for command in (mpi, working, links, start, blocks, cost, put):
        command.add_argument("--oxcl", type=Path, help="an oxcl binary (default: build a release one)")
    return root


def main() -> int:
    """Run one benchmark, and print its results as Markdown."""
    args = parser().parse_args()
    try:
        if args.command == "install":
            for peer in PEERS:
                peer.install()
            return 0
        oxcl = args.oxcl or build_oxcl()
        if args.command == "sparse":
            job = Job("sparse-all-reduce", args.ranks, args.transport)
            densities = args.density or sparse.DENSITIES
            for size in args.sizes:
                print(sparse.compare(oxcl, job, size, args.block_length, densities, args.rounds), end="\n\n")
            return 0
        if args.command == "model":
            axes = (args.op or model.OPS, args.ranks or [2, 4, 8], args.transport or ["shm", "tcp"])
            print(model.compare(oxcl, [Job(*each) for each in product(*axes)], args.sizes, args.rounds))
            return 0
        if args.command == "windows":
            print(windows.compare(oxcl, args.sizes, args.rounds))
            return 0
        if args.command == "memory":
            print(memory.measure(oxcl, args.ranks, args.transport, args.sizes))
            return 0
        if args.command == "startup":
            print(startup.measure(oxcl, args.ranks or [8, 128], args.transport, args.rounds))
            return 0
        if args.command == "hosts":
            entrants = args.time or ["stream", "f32", "bf16", "sparse"]
            for each, size in product(args.layout or map(layout, ["2x1", "4x1", "2x4"]), args.sizes):
                print(hosts.measure(oxcl, each, size, entrants), end="\n\n", flush=True)
            return 0
        ops = args.op or ["all-reduce"]
        for op in speed.OPS if "all" in ops else ops:
            job = Job(op, args.ranks, args.transport)
            print(speed.compare(oxcl, job, args.sizes, args.trials, args.rounds), end="\n\n", flush=True)
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
