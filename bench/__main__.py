"""The command line of the benchmarks."""

import argparse
import re
import sys
from pathlib import Path

from bench import memory, speed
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

    for command in (mpi, working):
        command.add_argument("--transport", choices=["shm", "tcp"], default="shm")
        command.add_argument("--oxcl", type=Path, help="an oxcl binary (default: build a release one)")
    return root


def main() -> int:
    """Run one benchmark, and print its results as Markdown."""
    args = parser().parse_args()
    try:
        oxcl = args.oxcl or build_oxcl()
        if args.command == "memory":
            print(memory.measure(oxcl, args.ranks, args.transport, args.sizes))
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
