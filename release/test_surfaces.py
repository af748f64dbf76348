"""Compares each public surface with its record in recorded/."""

from pathlib import Path

import pytest

from release.commands import ROOT, run
from release.surfaces import declared, python, running, rust


@pytest.fixture
def compare(request, updating):
    record = Path(__file__).with_name("recorded") / f"{request.node.name.removeprefix('test_')}.txt"

    def compare(surface):
        lines = list(surface)
        assert lines, "nothing was found"
        if updating:
            record.write_text("".join(f"{line}\n" for line in lines))
        recorded = record.read_text().splitlines()
        if lines == recorded:
            return
        changes = {
            "Gone or changed, which breaks those who use it:": [f"- {x}" for x in recorded if x not in lines],
            "New, and to be kept from now on:": [f"+ {x}" for x in lines if x not in recorded],
        }
        report = [line for title, found in changes.items() if found for line in (title, *found)]
        head = f"The public surface differs from {record.relative_to(ROOT)}."
        advice = (
            "If that is meant, run `UPDATE_SURFACES=1 pytest release/test_surfaces.py` and commit the result."
        )
        pytest.fail("\n".join([head, *(report or ["Its order has changed."]), advice]), pytrace=False)

    return compare


def test_rust(compare, target):
    run("cargo", "doc", "--workspace", "--no-deps", cwd=ROOT, RUSTDOCFLAGS="-D warnings")
    compare(rust.surface(target / "doc/oxcl"))


def test_python(compare):
    compare(python.surface(ROOT))


def test_c(compare, built):
    compare(declared.c(ROOT / "crates/oxcl-nccl-abi/include/nccl.h", built / "deps/libnccl.so"))


def test_command(compare, built):
    compare(running.command(built / "oxcl"))


def test_settings(compare):
    compare(declared.settings(ROOT / "docs/settings.md"))


def test_http(compare, built):
    compare(running.http(built / "deps/libnccl.so"))


def test_thrift(compare):
    compare(declared.thrift(ROOT / "crates/oxcl-serve/comms_tracing.thrift"))
