"""The surfaces that only a running program shows: the command's flags, and the pages served over HTTP."""

import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path

from release.commands import run

# One rank that has made one call, and stays until its input is closed.
RANK = """
import ctypes as c, sys
nccl, comm, value = c.CDLL(sys.argv[1]), c.c_void_p(), c.byref(c.c_float())
assert nccl.ncclCommInitAll(c.byref(comm), 1, None) == nccl.ncclSetTrainingStep(c.c_uint64(1)) == 0
assert nccl.ncclAllReduce(value, value, c.c_size_t(1), 7, 0, comm, None) == 0
print("ready", flush=True)
sys.stdin.read()
"""


def command(oxcl: Path) -> Iterator[str]:
    """Each command's arguments, with their defaults and choices, and the variables that ranks are given."""
    commands = run(oxcl, "-h").partition("Commands:")[2].partition("\n\n")[0]
    for words in [[], *([name] for name in re.findall(r"^  (\S+)", commands, re.M) if name != "help")]:
        page = run(oxcl, *words, "-h")
        yield from re.findall(r"^Usage: (.*)", page, re.M)
        for flag, prose in re.findall(r"^ {2,6}([-<\[]\S*(?: \S+)*)(.*(?:\n {7,}.*)*)", page, re.M):
            facts = re.findall(r"\[(?:default|possible values|alias|aliases): [^\]]*\]", prose)
            yield " ".join(["oxcl", *words, flag, *facts])
    variables = run("env", "-i", oxcl, "run", "-n", 2, "--", "/usr/bin/env", "-0").split("\0")
    yield from sorted({f"oxcl run sets {pair.partition('=')[0]}" for pair in variables if pair})


def get(port: int, path: str) -> tuple[str, str]:
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", path)
    with connection.getresponse() as answer:
        return f"{answer.status} {answer.headers['Content-Type']}", answer.read().decode()


def http(library: Path) -> Iterator[str]:
    """The routes, and the names, types and labels of the metrics."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env, pipe = os.environ | {"OXCL_SERVE": str(port)}, subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", RANK, library], env=env, stdin=pipe, stdout=pipe) as rank:
        assert rank.stdout and rank.stdout.readline() == b"ready\n", "the rank did not start"
        # The answer for an unknown page lists the others.
        pages = {path: get(port, path) for path in sorted(re.findall(r"/\w+", get(port, "/")[1]))}
    yield from (f"GET {path}: {kind}" for path, (kind, _) in pages.items())
    if "/targets" in pages:
        yield f"/targets: {json.dumps(json.loads(pages['/targets'][1])).replace(str(port), 'PORT')}"
    metrics = pages.get("/metrics", ("", ""))[1]
    yield from sorted(f"/metrics: {kind}" for kind in re.findall(r"^# TYPE (.*)", metrics, re.M))
    samples = re.findall(r"^(\w+)\{(.*)\}", metrics, re.M)
    labels = re.compile(r'(\w+)="(?:[^"\\]|\\.)*"')
    yield from sorted({f"/metrics: {name}{{{', '.join(labels.findall(rest))}}}" for name, rest in samples})
