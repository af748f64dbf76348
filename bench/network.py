"""Hosts as network namespaces on one switch, with shaped links. Nothing outlives this process."""

import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from bench.programs import BenchError, json_lines, run

Command = Sequence[str | Path]

TIMEOUT_S = 120
# The bucket holds a millisecond's worth at 1 Gbit/s, which is more than one offloaded segment.
SHAPE = "tbf rate {bits}bit burst 128kb latency 50ms"


class Namespace:
    """A network namespace, held by a process that ends when its input does."""

    def __init__(self, stack: ExitStack, unshare: Sequence[str]) -> None:
        """Make the namespace by `unshare`, until `stack` closes."""
        pipe = subprocess.PIPE
        try:
            holder = subprocess.Popen(
                [*unshare, "sh", "-c", "echo; exec cat"], stdin=pipe, stdout=pipe, stderr=pipe, text=True
            )
        except OSError as error:
            raise BenchError(f"cannot start {unshare[0]}: {error.strerror}") from error
        stack.enter_context(holder)
        if not (holder.stdout and holder.stdout.readline()):
            raise BenchError(f"cannot make a network namespace: {holder.communicate()[1].strip()}")
        self.pid = holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]

    def shell(self, *commands: str) -> str:
        """Run commands inside, and return their output."""
        return run([*self.enter, "sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; " + "; ".join(commands)])


class Network:
    """Hosts whose links carry `bits` a second each way, counting Ethernet, IP and TCP headers."""

    def __init__(self, stack: ExitStack, hosts: int, bits: int) -> None:
        """Make the hosts, until `stack` closes."""
        shape = SHAPE.format(bits=bits)
        switch = Namespace(stack, ["unshare", "--map-root-user", "--net"])
        switch.shell("ip link add switch up type bridge")
        self.hosts = [Namespace(stack, [*switch.enter, "unshare", "--net"]) for _ in range(hosts)]
        for number, host in enumerate(self.hosts):
            switch.shell(
                f"ip link add port{number} up master switch type veth peer name eth0 netns {host.pid}",
                f"tc qdisc add dev port{number} root {shape}",
            )
            host.shell(
                "ip link set lo up",
                f"ip address add {self.address(number)}/24 dev eth0",
                "ip link set eth0 up",
                f"tc qdisc add dev eth0 root {shape}",
            )

    @staticmethod
    def address(host: int) -> str:
        """Return a host's address, which means nothing outside."""
        return f"10.77.0.{host + 1}"

    def sent(self) -> list[tuple[int, int]]:
        """Return the bytes that have left each host, as its interface and as its shaper count them.

        The interface counts one set of headers for each offloaded segment, the shaper for each 1,500 bytes.
        """

        def counters(host: Namespace) -> tuple[int, int]:
            lists = host.shell("ip -json -stats link show eth0", "tc -json -stats qdisc show dev eth0")
            link, shaper = json_lines("\n".join(line[1:-1] for line in lists.splitlines()))
            return link["stats64"]["tx"]["bytes"], shaper["bytes"]

        return [counters(host) for host in self.hosts]

    def job(self, ranks_per_host: int, command: Command, env: Mapping[str, str] | None = None) -> list[str]:
        """Run a job's ranks, host by host, and return the output of each."""
        ranks = len(self.hosts) * ranks_per_host
        place = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": self.address(0), "MASTER_PORT": "29500"}

        def run_rank(rank: int) -> str:
            host = self.hosts[rank // ranks_per_host]
            return run([*host.enter, *command], {**place, **(env or {}), "RANK": str(rank)}, TIMEOUT_S)

        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(run_rank, range(ranks)))
