"""Holds the contests that were asked for, keeps their figures, and publishes them."""

import os
import platform
import re
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from bench import catalog, growth, page, startup, sweep
from bench.entrants import Options
from bench.programs import ROOT
from bench.results import FOLDER, Contest, Results
from bench.sections import Contests, Rendered, Section, compared, tables

PAGE = ROOT / "docs" / "performance.md"


def render_gpu(contests: Contests) -> Rendered:
    """Show what `gpu/bench.py` measured."""
    times, jumps = (
        tables(catalog.GPU, contests),
        sweep.cliffs("GPU, sizes in between", contests.get("gpu-sweep", Contest())),
    )
    return Rendered(times.blocks + jumps.blocks, times.verdicts + jumps.verdicts)


SECTIONS = [
    compared("all-reduce", "all-reduce", [catalog.ALL_REDUCE]),
    compared("collectives", "the-other-collectives", catalog.COLLECTIVES),
    compared("others", "other-calls", catalog.OTHER_CALLS),
    compared("crowded", "more-ranks-than-cores", catalog.CROWDED),
    compared("tcp", "over-tcp", [catalog.TCP]),
    compared("types", "16-bit-floats", [catalog.TYPES]),
    compared("pytorch", "pytorch", catalog.PYTORCH),
    Section("gpu", "on-a-gpu", {}, render_gpu),
    sweep.SECTION,
    growth.SECTION,
    startup.SECTION,
]
NAMES = list(
    dict.fromkeys(name for each in SECTIONS if each.contests for name in [each.name, *each.contests])
)


def machine() -> str:
    """Describe this machine."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def path_of(section: Section) -> Path:
    """Return the file of a section's raw figures."""
    return FOLDER / f"{section.name}.json"


def measure(section: Section, names: Sequence[str], options: Options) -> dict[str, Contest]:
    """Hold those of a section's contests that are named, or all if it is. No error ends the report."""
    contests = {}
    for name, hold in section.contests.items():
        if not names or name in names or section.name in names:
            start = time.monotonic()
            try:
                contests[name] = hold(options)
            except Exception:
                traceback.print_exc()
                contests[name] = Contest(failures=[f"The contest `{name}` could not be held."])
            print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return contests


def publish() -> None:
    """Rewrite the page from the figures that have been kept."""
    results = {each.name: Results.load(path_of(each)) for each in SECTIONS if path_of(each).exists()}
    page.rewrite(PAGE, SECTIONS, results)


def run(names: Sequence[str], options: Options, only_prints: bool) -> bool:
    """Measure section by section, and return whether every entrant ran."""
    is_whole = True
    for section in SECTIONS:
        if not (contests := measure(section, names, options)):
            continue
        is_whole &= not any(contest.failures for contest in contests.values())
        try:
            if not only_prints:
                earlier = Results.load(path_of(section)).contests if path_of(section).exists() else {}
                Results(machine(), {**earlier, **contests}).save(path_of(section))
            print(page.for_terminal(section, contests), end="\n\n", flush=True)
            if not only_prints:
                publish()
        except Exception:
            traceback.print_exc()
            is_whole = False
    return is_whole
