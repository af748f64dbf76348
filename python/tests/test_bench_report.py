"""The logic of `python3 -m bench report`, on made-up figures. Nothing here is timed."""

import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

sys.path.append(str(Path(__file__).parents[2]))

from bench import catalog, entrants, page, report, sweep, trials
from bench.programs import BenchError, Job
from bench.results import Contest, Results
from bench.rounds import KIB, MIB, SIZES, hold, timed


def contest(rows, runs=9):
    return Contest(
        {row: {s: [t] * runs for s, t in zip(SIZES, times, strict=True)} for row, times in rows.items()}
    )


def verdicts(figures):
    return [target.judge("", figures).cells()[2:] for target in catalog.ALL_REDUCE.targets]


ALL_REDUCE = {
    "oxcl": [1, 1, 1, 1, 1, 2],
    "Open MPI: default": [9, 9, 9, 9, 9, 9],
    "Open MPI: ring": [4, 4, 4, 99, 99, 99],
    "MPICH: default": [99, 99, 99, 4, 4, 1],
    "Bare loop: copied": [0.9, 0.1, 1, 1, 1, 1],
}


def test_targets_are_judged_against_the_best_peer_and_setting_at_each_size():
    # The speed-ups are 4, five times, and 0.5: the sixth root of 512.
    assert verdicts(contest(ALL_REDUCE)) == [
        ["2.83x", "Yes"],
        ["0.50x at 128 MiB", "**No**"],
        ["2.00x at 128 MiB", "**No**"],
        ["100 ns", "Yes"],
    ]


def test_a_missing_peer_gives_no_verdict_and_few_runs_are_named():
    rows = {row: times for row, times in ALL_REDUCE.items() if "MPICH" not in row}
    found = [met for _, met in verdicts(contest(rows, runs=3))]
    assert found == ["Not measured", "Not measured", "**No** (runs: 3)", "Yes (runs: 3)"]


def test_entrants_rotate_and_one_that_fails_is_reported_and_dropped():
    order = []

    def entrant(name):
        def timer(sizes):
            order.append(name)
            if name == "b":
                raise BenchError("broken")
            return [1.0] * len(sizes)

        return timed(name, timer, [8])

    held = hold("test", [entrant(name) for name in "abc"], 4)
    assert "".join(order) == "abc" + "bca" + "ca" + "ac"
    assert held.figures == {"a": {8: [1.0] * 4}, "c": {8: [1.0] * 4}}
    assert held.failures == ["b failed twice, and was left out from then on."]


def test_trials_are_held_once_and_the_defaults_stay_unless_far_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "FOLDER", tmp_path)
    calls = []

    def timer(time):
        return lambda sizes: calls.append(sizes) or [time(size) for size in sizes]

    timers = {"default": timer(lambda _: 2), "big": timer(lambda size: 1 if size >= MIB else 3)}
    enter = lambda: trials.tuned("Peer", "v1", Job("all-reduce", 2, "shm"), timers, [8, 2 * MIB, 128 * MIB])  # noqa: E731
    enter()
    calls.clear()
    field = enter()
    assert not calls
    entered = {each.name: [size for _, size, _ in each.run()] for each in field}
    assert entered == {"Peer: default": [8, 2 * MIB], "Peer: big": [2 * MIB, 128 * MIB]}


def test_cliffs_are_found_but_not_linear_growth_or_a_slow_round():
    runs = {100: [1, 3, 1], 200: [2, 6, 2], 204: [8, 24, 8], 400: [4, 12, 4]}
    assert sweep.jumps(runs) == pytest.approx({(100, 200): 1, (200, 204): 4 / 1.02, (204, 400): 2})


def test_a_section_is_rewritten_alone_and_from_its_file(tmp_path):
    path = Path(shutil.copy(report.PAGE, tmp_path))
    figures = {each.name: contest(ALL_REDUCE) for each in catalog.COLLECTIVES}
    Results("a <machine>", {"all-reduce": contest(ALL_REDUCE)}).save(tmp_path / "saved.json")
    results = {"all-reduce": Results.load(tmp_path / "saved.json"), "collectives": Results("", figures)}
    page.rewrite(path, report.SECTIONS, results)
    first = path.read_text()
    assert "| Open MPI | 4.00 | 4.00 | 4.00 | 9.00 | 9.00 | 9.00 |" in first
    assert "a <machine>" in "".join(ElementTree.parse(tmp_path / "plots/speedup.svg").getroot().itertext())

    page.rewrite(
        path, report.SECTIONS, {"tcp": Results("", {"tcp": Contest(failures=["oxcl failed once."])})}
    )
    second = path.read_text()
    assert "oxcl failed once." in second[page.between_markers(second, "tcp")]
    assert "| [All-reduce over TCP](#over-tcp) | 3x Gloo | - | Not measured |" in second
    assert "| [All-reduce](#all-reduce) | 2.3x the better MPI | 2.83x | Yes |" in second
    assert (
        second.partition("## Sizes in between")[2]
        == report.PAGE.read_text().partition("## Sizes in between")[2]
    )


def test_the_page_has_markers_and_a_heading_for_every_section():
    text = report.PAGE.read_text()
    for section in report.SECTIONS:
        heading = (
            text[: page.between_markers(text, section.name).start].rpartition("\n## ")[2].splitlines()[0]
        )
        assert heading.lower().replace(" ", "-") == section.anchor


@pytest.mark.skipif(sys.platform != "linux", reason="the bare loops use Linux's calls")
@pytest.mark.parametrize(
    "job",
    [Job(op, 2, "shm") for op in sweep.OPS] + [Job("all-reduce", 3, "shm"), Job("all-reduce", 2, "tcp")],
    ids=str,
)
def test_bare_loops_give_right_results(job, monkeypatch):
    monkeypatch.setattr("bench.rounds.repeats", lambda *_: (1, 1))
    name, ways = entrants.floor_ways(job)
    # A sandbox may forbid reading another process. A loop exits with an error if its result is wrong.
    for way in set(ways) - {"read"}:
        assert len(entrants.time_floor(name, way, job, [8, 320 * KIB + 24])) == 2
