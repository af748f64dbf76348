"""Usage: time_link.py stream BYTES ADDRESS... or time_link.py gloo BYTES, as each rank of a job.

Times what oxcl is compared with between hosts, and prints the median as `oxcl bench --json` does.
"""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from statistics import median

PORT = 29501
REPEATS = 3


def microseconds(call: Callable[[], object], barrier: Callable[[], object]) -> float:
    """Time a call, after one that warms up."""
    times = []
    for _ in range(1 + REPEATS):
        barrier()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times[1:]) * 1e6


def connect(address: str) -> socket.socket:
    """Connect to a host that may not be listening yet."""
    for _ in range(1000):
        try:
            return socket.create_connection((address, PORT))
        except ConnectionRefusedError:
            time.sleep(0.01)
    raise SystemExit(f"nothing listens at {address}")


def stream(size: int, addresses: Sequence[str]) -> float:
    """Send to the next host on a bare TCP connection, while receiving as much from the one before."""
    listener = socket.create_server(("", PORT))
    outgoing = connect(addresses[(int(os.environ["RANK"]) + 1) % len(addresses)])
    incoming = listener.accept()[0]
    data, room = bytes(size), bytearray(size)

    def exchange() -> None:
        sender = threading.Thread(target=outgoing.sendall, args=[data])
        sender.start()
        if incoming.recv_into(room, size, socket.MSG_WAITALL) != size:
            raise SystemExit("the stream ended early")
        sender.join()

    def barrier() -> None:
        for _ in addresses:
            outgoing.sendall(b"0")
            incoming.recv(1)

    return microseconds(exchange, barrier)


def gloo(size: int) -> float:
    """All-reduce floats through PyTorch's Gloo."""
    import torch  # Slow, and not needed for the stream.

    torch.distributed.init_process_group("gloo")
    values = torch.zeros(size // 4)
    taken = microseconds(lambda: torch.distributed.all_reduce(values), torch.distributed.barrier)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return taken


if __name__ == "__main__":
    kind, size, *addresses = sys.argv[1:]
    print(json.dumps({"time_us": gloo(int(size)) if kind == "gloo" else stream(int(size), addresses)}))
