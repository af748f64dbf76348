"""Building and running the programs that are measured."""

import json
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# For one run of one entrant, which takes a few seconds at most unless it hangs.
TIMEOUT_S = 60


class BenchError(Exception):
    """A program could not be built or run."""


@dataclass(frozen=True)
class Job:
    """One collective on one set of ranks."""

    op: str
    ranks: int
    transport: str


def run(command: Sequence[str | Path], env: Mapping[str, str] | None = None, timeout: float = 1800) -> str:
    """Return a command's output, with `env` added to the environment."""
    words = [str(word) for word in command]
    try:
        process = subprocess.Popen(
            words,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
    except OSError as error:
        raise BenchError(f"cannot start {words[0]}: {error.strerror}") from error
    with process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as error:
            # Not SIGKILL at first: a launcher needs the chance to end its ranks.
            process.terminate()
            try:
                process.communicate(timeout=10)
            except subprocess.TimeoutExpired:
                process.kill()
            raise BenchError(f"`{shlex.join(words)}` took over {timeout:.0f} s") from error
    if process.returncode != 0:
        raise BenchError(f"`{shlex.join(words)}` exited with {process.returncode}:\n{errors.strip()}")
    return output


def json_lines(output: str) -> list[dict[str, Any]]:
    """Parse the lines that hold an object; launchers may print others."""
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def times_of(output: str) -> list[float]:
    """Return the microseconds that a timing program printed."""
    return [line["time_us"] for line in json_lines(output)]


def build_c(compiler: Sequence[str | Path], source: str, program: Path, *libraries: str) -> Path:
    """Compile a file of this folder, unless the program is newer than it and every header."""
    folder = Path(__file__).parent
    changed = max(path.stat().st_mtime for path in [folder / source, *folder.rglob("*.h")])
    if not program.exists() or program.stat().st_mtime < changed:
        program.parent.mkdir(parents=True, exist_ok=True)
        run([*compiler, folder / source, "-o", program, *libraries])
    return program


def build_oxcl() -> Path:
    """Build the release binary."""
    manifest = ROOT / "crates" / "oxcl-cli" / "Cargo.toml"
    messages = run(["cargo", "build", "--release", "--message-format=json", "--manifest-path", manifest])
    return Path(next(line["executable"] for line in json_lines(messages) if line.get("executable")))


def run_oxcl(
    oxcl: Path, job: Job, sizes: Sequence[int], *flags: str, timeout: float = 1800
) -> list[dict[str, Any]]:
    """Return the result of `oxcl bench` for each size."""
    options = ["-n", str(job.ranks), "--transport", job.transport, "--sizes", ",".join(map(str, sizes))]
    return json_lines(run([oxcl, "bench", job.op, *options, "--json", *flags], timeout=timeout))
