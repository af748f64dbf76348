"""The command line of the benchmarks."""

import argparse
import re
import sys
from itertools import product
from pathlib import Path

from bench import hosts, model, report, sparse, windows
from bench.entrants import Options
from bench.peers import MPICH, OPEN_MPI
from bench.programs import BenchError, Job, build_oxcl

UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
PARTS = f"The parts are {', '.join(report.NAMES)}"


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


def part(text: str) -> str:
    """Parse the name of a section of the report, or of one of its contests."""
    if text not in report.NAMES:
        raise argparse.ArgumentTypeError(f"no part is named {text!r}. {PARTS}")
    return text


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

    whole = commands.add_parser(
        "report", help="run oxcl and its peers in turn, and rewrite docs/performance.md"
    )
    whole.add_argument("names", type=part, nargs="*", metavar="PART", help=f"default: all. {PARTS}")
    whole.add_argument("--rounds", type=positive, default=9, help="runs behind each median (default: 9)")
    whole.add_argument("--sizes", type=sizes, help="such as 8,4K,1M (default: each part's own)")
    whole.add_argument("--python", type=Path, default=sys.executable, help="a Python that has torch and oxcl")
    whole.add_argument("--print", action="store_true", help="only print: keep no figures, and change no file")
    whole.add_argument("--baseline", type=Path, help="another oxcl binary to compare with (implies --print)")
    whole.add_argument(
        "--without", choices=["peers", "floors"], action="append", default=[], help="(implies --print)"
    )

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

    commands.add_parser("render", help="rewrite docs/performance.md from the figures in target/bench")
    commands.add_parser("install", help="install Open MPI and MPICH, which some tests use too")

    blocks.add_argument("--transport", choices=["shm", "tcp"], default="shm")
    for command in (whole, links, blocks, cost, put):
        command.add_argument("--oxcl", type=Path, help="an oxcl binary (default: build a release one)")
    return root


def main() -> int:
    """Run one benchmark, and print its results as Markdown."""
    args = parser().parse_args()
    try:
        if args.command == "install":
            for peer in (OPEN_MPI, MPICH):
                peer.install()
            return 0
        if args.command == "render":
            report.publish()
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
        if args.command == "hosts":
            entrants = args.time or ["stream", "f32", "bf16", "sparse"]
            for each, size in product(args.layout or map(layout, ["2x1", "4x1", "2x4"]), args.sizes):
                print(hosts.measure(oxcl, each, size, entrants), end="\n\n", flush=True)
            return 0
        has_peers, has_floors = (kind not in args.without for kind in ("peers", "floors"))
        options = Options(oxcl, args.baseline, args.python, args.rounds, args.sizes, has_peers, has_floors)
        return int(not report.run(args.names, options, bool(args.print or args.baseline or args.without)))
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
