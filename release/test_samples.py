"""Checks today's product against the files that each release wrote, in samples/VERSION.

What oxcl reads must still mean the same. What it writes must still have every field, with the same type.
"""

import json
import pickle
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from release.commands import run

SAMPLES = Path(__file__).with_name("samples")
BENCH = "bench all-reduce --batches 1 --calls 1 --json --sizes"
EXPLAIN = ["explain", "all-reduce", "-n", 2, "--bytes", 16, "--json", "--file"]
FORMATS = [
    "bench.jsonl",
    "tune.jsonl",
    "explain.json",
    "job/*.json",
    "job/*.jsonl",
    "job/flight/*",
    "verdict.json",
    "perfetto.json",
]


def analyze(oxcl, folder):
    verdict = run(oxcl, "analyze", "job", "--json", "--perfetto", "perfetto.json", cwd=folder)
    (folder / "verdict.json").write_text(verdict)


def write_samples(oxcl, folder):
    """The job fails after a few calls, because rank 2 has another size."""
    traced = ["env", "OXCL_HOST_ID=node0", "OXCL_TRACE_DIR=job", "OXCL_TRACE_FORMATS=json,flight,lines"]
    ranks = [
        oxcl,
        "run",
        "-n",
        "3",
        "--keep-going",
        "--",
        "sh",
        "-c",
        f'exec "$0" {BENCH} $((8 + RANK / 2 * 8))',
    ]
    failed = subprocess.run([*traced, *ranks, oxcl], cwd=folder, capture_output=True, text=True)
    assert failed.returncode == 1, failed.stderr
    analyze(oxcl, folder)
    (folder / "bench.jsonl").write_text(run(oxcl, *BENCH.split(), 8, "-n", 2, cwd=folder))
    tune = ["tune", "all-reduce", "-n", 2, "--sizes", 16, "--rounds", 1, "--json", "-o", "tuner.conf"]
    (folder / "tune.jsonl").write_text(run(oxcl, *tune, cwd=folder))
    (folder / "explain.json").write_text(run(oxcl, *EXPLAIN, "tuner.conf", cwd=folder))


@pytest.fixture(scope="module")
def oxcl(built):
    return built / "oxcl"


@pytest.fixture(scope="module")
def fresh(oxcl, tmp_path_factory):
    write_samples(oxcl, folder := tmp_path_factory.mktemp("fresh"))
    return folder


@pytest.fixture(params=sorted(SAMPLES.glob("*")), ids=lambda folder: folder.name)
def stored(request):
    return request.param


def load(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    if path.suffix == ".json":
        return json.loads(path.read_text())
    # The flight recorder has the ids of communicators as keys.
    return pickle.loads(re.sub(rb"[0-9a-f]{16}", b"0" * 16, path.read_bytes()))


def losses(old, new, path=""):
    """Compares all the values that two files have at one path. A null or an empty list fits anything."""
    old, new = ([value for value in values if value is not None] for values in (old, new))
    if not old or not new:
        return
    before, now = ({type(x).__name__.replace("float", "int") for x in values} for values in (old, new))
    if before.isdisjoint(now):
        yield f"{path} has changed its type"
        return
    lists = [[x for value in values if isinstance(value, list) for x in value] for values in (old, new)]
    yield from losses(*lists, f"{path}[]")
    for key in sorted({key for value in old if isinstance(value, dict) for key in value}):
        fields = [[x[key] for x in values if isinstance(x, dict) and key in x] for values in (old, new)]
        yield from losses(*fields, f"{path}.{key}") if fields[1] else [f"{path}.{key} is gone"]


def test_this_release_has_samples(oxcl, fresh, updating):
    folder = SAMPLES / run(oxcl, "--version").split()[1]
    if updating and not folder.exists():
        shutil.copytree(fresh, folder)
    assert folder.exists(), "run `UPDATE_SURFACES=1 pytest release/test_samples.py` and commit the result"


@pytest.mark.parametrize("pattern", FORMATS)
def test_every_field_is_still_written(oxcl, stored, fresh, pattern, tmp_path):
    # The reports' fields depend on what happened, so they are made from the stored job.
    if pattern in ("verdict.json", "perfetto.json"):
        shutil.copytree(stored / "job", tmp_path / "job")
        analyze(oxcl, fresh := tmp_path)
    old, new = ([load(path) for path in folder.glob(pattern)] for folder in (stored, fresh))
    assert any(old) and any(new), f"{pattern} is missing or empty"
    lost = "\n".join(losses(old, new))
    assert not lost, f"readers of files like {stored / pattern} would break:\n{lost}"


def test_dumps_get_the_same_verdict(oxcl, stored, tmp_path):
    shutil.copytree(stored / "job", tmp_path / "job")
    analyze(oxcl, tmp_path)
    verdict = load(tmp_path / "verdict.json")
    assert (verdict["verdict"], verdict["ranks"], verdict["hosts"]) == ("mismatch", [2], ["node0"])


def test_a_tuner_file_makes_the_same_choice(oxcl, stored):
    before, now = load(stored / "explain.json"), json.loads(run(oxcl, *EXPLAIN, "tuner.conf", cwd=stored))
    assert "tuner.conf" in now["reasons"]["algorithm"]
    assert (now["algorithm"], now["protocol"]) == (before["algorithm"], before["protocol"])


@pytest.mark.parametrize("name", ["bench.jsonl", "tune.jsonl"])
def test_saved_times_still_make_a_tuner_file(oxcl, stored, name, tmp_path):
    run(oxcl, "tune", "--from", stored / name, "-o", "tuner.conf", cwd=tmp_path)
    chosen = json.loads(run(oxcl, *EXPLAIN, "tuner.conf", cwd=tmp_path))
    assert "tuner.conf" in chosen["reasons"]["algorithm"]
    assert chosen["algorithm"] in {line["algorithm"] for line in load(stored / name)}
