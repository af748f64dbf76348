"""How close a tuned file and the default come to the best candidate: `python3 -m bench.tuning`.

One sweep writes the file. A second, in new processes, gives the times that both are judged by.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench import markdown
from bench.programs import BenchError, build_oxcl, json_lines, run

TUNED_TARGET = 1.10
DEFAULT_TARGET = 1.25


@dataclass(frozen=True)
class Point:
    """One call at one size: the fresh times of three candidates."""

    best: dict[str, Any]
    tuned: dict[str, Any]
    default: dict[str, Any]

    def losses(self) -> tuple[float, float]:
        """Return the tuned and the default time over the best."""
        best = self.best["time_us"]
        return self.tuned["time_us"] / best, self.default["time_us"] / best

    def describe(self) -> list[str]:
        """Return its row in the table of misses."""
        rows = (self.best, self.tuned, self.default)
        call = f"{self.best['op']}, {self.best['ranks']} ranks, {markdown.size(self.best['bytes'])}"
        return [call, *(f"{row['algorithm']} {row['protocol']} {row['time_us']:.2f}" for row in rows)]


def judge(oxcl: Path, file: Path, rows: Sequence[dict[str, Any]]) -> Point:
    """Find the best, the tuned and the default among the candidates for one call at one size."""
    call = [rows[0]["op"], "-n", str(rows[0]["ranks"]), "--bytes", str(rows[0]["bytes"])]
    (chosen,) = json_lines(run([oxcl, "explain", *call, "--file", file, "--json"]))
    keys = ("algorithm", "protocol", "channels")
    return Point(
        min(rows, key=lambda row: row["time_us"]),
        next(row for row in rows if all(row[key] == chosen[key] for key in keys)),
        next(row for row in rows if row["default"]),
    )


def measure(oxcl: Path, ranks: int, flags: Sequence[str]) -> tuple[list[Point], float]:
    """Return the points of a fresh sweep, and the seconds that tuning took."""
    with tempfile.TemporaryDirectory() as folder:
        tuned, scratch = Path(folder, "tuned.conf"), Path(folder, "fresh.conf")
        command: list[str | Path] = [oxcl, "tune", "-n", str(ranks), "--pin", *flags]
        start = time.monotonic()
        run([*command, "-o", tuned])
        seconds = time.monotonic() - start
        sizes = defaultdict(list)
        for row in json_lines(run([*command, "-o", scratch, "--json"])):
            sizes[row["op"], row["bytes"]].append(row)
        return [judge(oxcl, tuned, rows) for rows in sizes.values()], seconds


def summary(losses: Sequence[float], target: float) -> str:
    """Sum up some ratios to the best."""
    met = f"{sum(loss <= target for loss in losses)} of {len(losses)} within {target:.2f}x"
    return f"{geometric_mean(losses):.2f}x, worst {max(losses):.2f}x; {met}"


def compare(oxcl: Path, rank_counts: Sequence[int], flags: Sequence[str]) -> str:
    """Tune and sweep at each number of ranks, and return the results."""
    rows, misses = [], []
    for ranks in rank_counts:
        print(f"tuning {ranks} ranks", file=sys.stderr)
        points, seconds = measure(oxcl, ranks, flags)
        tuned, default = zip(*(point.losses() for point in points), strict=True)
        figures = [summary(tuned, TUNED_TARGET), summary(default, DEFAULT_TARGET)]
        rows.append([str(ranks), f"{seconds:.0f} s", *figures])
        misses += [p for p in points if p.losses()[0] > TUNED_TARGET or p.losses()[1] > DEFAULT_TARGET]
    missed = markdown.table(
        ["Missed (us)", "Best", "Tuned", "Default"], [point.describe() for point in misses]
    )
    return f"{missed}\n\n{markdown.table(['Ranks', 'Tuning took', 'Tuned / best', 'Default / best'], rows)}"


def main() -> None:
    """Run the comparison. Other arguments go to `oxcl tune`."""
    parser = argparse.ArgumentParser(prog="python3 -m bench.tuning", description=__doc__)
    parser.add_argument("--oxcl", type=Path, help="the binary [default: build a release]")
    parser.add_argument("--ranks", default="2,4", help="numbers of ranks [default: 2,4]")
    args, flags = parser.parse_known_args()
    try:
        print(compare(args.oxcl or build_oxcl(), [int(ranks) for ranks in args.ranks.split(",")], flags))
    except BenchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
