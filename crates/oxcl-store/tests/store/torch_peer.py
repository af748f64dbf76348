"""PyTorch's end of the store tests: `server`, `host` (which waits for 3 ranks) or `client PORT`."""

import socket
import sys
import threading
from datetime import timedelta

try:
    import torch.distributed as dist
except ImportError as error:
    print(f"skip: {error}", flush=True)
    sys.exit()

LONG = timedelta(seconds=60)


def raises(kind, call, *arguments):
    try:
        call(*arguments)
    except kind:
        return True
    return False


def use_every_operation(store):
    assert store.get("from_rust") == b"\0\xff"
    store.set("a", "1")
    store.append("a", "2")
    assert store.add("a", 30) == 42
    store.multi_set(["b", "c"], ["x", ""])
    assert store.multi_get(["a", "b", "c"]) == [b"42", b"x", b""]
    assert store.compare_set("d", "no", "1") == b"no"
    assert not store.check(["a", "d"])
    assert store.compare_set("d", "", "1") == b"1"
    assert store.compare_set("d", "0", "2") == b"1"
    assert store.compare_set("d", "1", "2") == b"2"
    assert store.check(["a", "d"])
    assert store.delete_key("c")
    assert not store.delete_key("c")
    assert store.num_keys() == 5  # with init/
    assert {"a", "b", "d", "from_rust"} <= set(store.list_keys())
    assert raises(dist.DistStoreError, store.wait, ["never"], timedelta(milliseconds=50))

    store.queue_push("q", "1")
    store.queue_push("q", "2")
    assert store.queue_len("q") == 2
    assert [store.queue_pop("q"), store.queue_pop("q")] == [b"1", b"2"]
    assert raises(dist.QueueEmptyError, store.queue_pop, "q", False)

    popped = []
    takers = [store.clone() for _ in range(3)]
    threads = [threading.Thread(target=lambda s=s: popped.append(s.queue_pop("q"))) for s in takers]
    for thread in threads:
        thread.start()
    for value, thread in zip("abc", threads, strict=True):
        thread.join(0.05)
        store.queue_push("q", value)
    for thread in threads:
        thread.join()
    assert sorted(popped) == [b"a", b"b", b"c"]

    dist.PrefixStore("pre", store).set("big", b"z" * (8 << 20))
    assert len(store.get("pre/big")) == 8 << 20


def main(role, port="0"):
    port = int(port)
    if role in ("server", "host"):
        # Left to itself, PyTorch listens on all interfaces.
        listener = socket.create_server(("127.0.0.1", port))
        port = listener.getsockname()[1]
        print(port, flush=True)
        ranks = 3 if role == "host" else None
        store = dist.TCPStore("127.0.0.1", port, ranks, True, LONG, master_listen_fd=listener.detach())
        store.set("ready", "yes")
        sys.stdin.read()
    else:
        use_every_operation(dist.TCPStore("127.0.0.1", port, 2, False, LONG))
        locked = int(input())
        intruder = dist.TCPStore("127.0.0.1", locked, None, False, LONG, wait_for_workers=False)
        assert raises(dist.DistNetworkError, intruder.get, "key")
        print("passed", flush=True)


main(*sys.argv[1:])
