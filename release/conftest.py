import json
import os
from pathlib import Path

import pytest

from release.commands import ROOT, run


@pytest.fixture(scope="session")
def target():
    return Path(
        json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=ROOT))["target_directory"]
    )


@pytest.fixture(scope="session")
def built(target):
    """Cargo's folder, with the command and the C library. After `cargo test`, nothing is compiled."""
    run("cargo", "test", "--workspace", "--no-run", "--test", "command", "--test", "stand_in", cwd=ROOT)
    return target / "debug"


@pytest.fixture(scope="session")
def updating():
    return "UPDATE_SURFACES" in os.environ
