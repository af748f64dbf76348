"""The raw figures of the report, and the files that keep them."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from bench.programs import ROOT, BenchError

FOLDER = ROOT / "target" / "bench"


def library(row: str) -> str:
    """Return the first part of a row's name, which is `Library` or `Library: setting`."""
    return row.partition(": ")[0]


@dataclass
class Contest:
    """What entrants that took turns gave: by row, then by size, one figure for each run."""

    figures: dict[str, dict[int, list[float]]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def add(self, row: str, size: int, figure: float) -> None:
        """Record one run."""
        self.figures.setdefault(row, {}).setdefault(size, []).append(figure)

    def sizes(self) -> list[int]:
        """Return the sizes that any row has."""
        return sorted({size for row in self.figures.values() for size in row})

    def libraries(self) -> list[str]:
        """Return the libraries that have figures."""
        return list(dict.fromkeys(map(library, self.figures)))

    def best_row(self, libraries: Iterable[str], size: int) -> str | None:
        """Return the row with the lowest median, among every setting of these libraries."""
        rows = [row for row, runs in self.figures.items() if library(row) in libraries and size in runs]
        return min(rows, key=lambda row: median(self.figures[row][size]), default=None)

    def runs(self, libraries: Iterable[str], size: int) -> list[float]:
        """Return the figures of that row."""
        row = self.best_row(libraries, size)
        return self.figures[row][size] if row else []

    def best(self, libraries: Iterable[str], size: int) -> float | None:
        """Return the median of that row."""
        runs = self.runs(libraries, size)
        return median(runs) if runs else None


@dataclass
class Results:
    """The contests of one section of the report, and where they ran."""

    machine: str
    contests: dict[str, Contest]

    def save(self, path: Path) -> None:
        """Write the file whole, or not at all."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Read a file that `save` or `gpu/bench.py` wrote."""
        try:
            saved = json.loads(path.read_text())
            contests = {
                name: Contest(
                    {
                        row: {int(size): list(map(float, runs)) for size, runs in sizes.items() if runs}
                        for row, sizes in contest["figures"].items()
                    },
                    contest.get("failures", []),
                )
                for name, contest in saved["contests"].items()
            }
            return cls(saved["machine"], contests)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BenchError(f"cannot read the results in {path}: {error!r}") from error
