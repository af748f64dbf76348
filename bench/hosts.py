"""All-reduce between hosts on shaped links: its speed, and the bytes that leave each host."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench import markdown
from bench.network import Network
from bench.programs import json_lines

LINE_BITS = 10**9
BATCHES = 3
# `oxcl bench` makes a checked call before the timed ones, and another after.
CALLS = BATCHES + 2
TIME_LINK = Path(__file__).with_name("time_link.py")
SPARSE = ["sparse-all-reduce", "--density", "0.01"]
ENTRANTS = ("stream", "f32", "bf16", "f16", "sparse", "gloo")


@dataclass(frozen=True)
class Layout:
    """How many hosts there are, and how many ranks each has."""

    hosts: int
    ranks_per_host: int

    @property
    def ranks(self) -> int:
        """The size of the job."""
        return self.hosts * self.ranks_per_host


@dataclass(frozen=True)
class Trial:
    """One buffer size on one network."""

    oxcl: Path
    network: Network
    layout: Layout
    size: int

    def time(self, entrant: str) -> tuple[str, float, list[float]]:
        """Return a label, the microseconds of a call, and the buffers that it sends by both counters."""
        peer = [sys.executable, str(TIME_LINK), entrant, str(self.size)]
        if entrant == "stream":
            outputs = self.network.job(1, [*peer, *map(Network.address, range(self.layout.hosts))])
            return "Bare TCP, each host to the next", slowest(outputs), []
        if entrant == "gloo":
            outputs = self.network.job(self.layout.ranks_per_host, peer, {"GLOO_SOCKET_IFNAME": "eth0"})
            return "Gloo, f32", slowest(outputs), []
        call = SPARSE if entrant == "sparse" else ["all-reduce", "--dtype", entrant]
        loop = ["--sizes", str(self.size), "--batches", str(BATCHES), "--calls", "1", "--json"]
        before = self.network.sent()
        outputs = self.network.job(self.layout.ranks_per_host, [self.oxcl, "bench", *call, *loop])
        pairs = list(zip(before, self.network.sent(), strict=True))
        sent = [max(new[by] - old[by] for old, new in pairs) / CALLS / self.size for by in (0, 1)]
        how = "1% of blocks" if entrant == "sparse" else json_lines(outputs[0])[0]["algorithm"]
        return f"oxcl, {entrant} ({how})", slowest(outputs), sent

    def shares_of_line_rate(self, entrant: str, time: float) -> list[str]:
        """Return bus bandwidth by ranks, as nccl-tests has it, and by hosts, which the links bound."""
        if entrant == "sparse":
            return ["", ""]
        share = self.size * 8e6 / time / LINE_BITS
        if entrant == "stream":
            return ["", f"{share:.1%}"]
        return [f"{share * 2 * (count - 1) / count:.1%}" for count in (self.layout.ranks, self.layout.hosts)]


def slowest(outputs: list[str]) -> float:
    """Return the longest time that any rank printed."""
    return max(float(line["time_us"]) for output in outputs for line in json_lines(output))


def measure(oxcl: Path, layout: Layout, size: int, entrants: list[str]) -> str:
    """Time each entrant on the same links, and return the results."""
    with ExitStack() as stack:
        trial = Trial(oxcl, Network(stack, layout.hosts, LINE_BITS), layout, size)
        results = {entrant: trial.time(entrant) for entrant in entrants}
    rows = []
    for entrant, (label, time, sent) in results.items():
        speed = f"{results['f32'][1] / time:.2f}x" if "f32" in results and entrant != "stream" else ""
        traffic = [f"{buffers:.3f}" for buffers in sent] or ["", ""]
        rows.append([label, f"{time / 1e3:.1f}", speed, *trial.shares_of_line_rate(entrant, time), *traffic])
    header = ["", "ms", "Speed over oxcl f32", "Bus bandwidth, of line rate", "The same, by hosts"]
    header += ["Buffers leaving a host", "With every frame's headers"]
    title = (
        f"{layout.hosts} hosts of {layout.ranks_per_host}, 1 Gbit/s, {markdown.size(size)}, {BATCHES} calls"
    )
    return f"{title}\n\n{markdown.table(header, rows)}"
