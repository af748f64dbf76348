"""Other people's tools read what oxcl serves and writes: Thrift, Prometheus, PyTorch and Chromium."""

import contextlib
import hashlib
import hmac
import html
import importlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

DEADLINE = 300
IDL = Path(__file__).parents[2] / "crates/oxcl-serve/comms_tracing.thrift"
# All of 127.0.0.0/8 is this host, and no other test uses this address.
HOST, PORT = f"127.254.{os.getpid() >> 8 & 255}.{os.getpid() & 255}", 21700
TOKEN = hmac.new(b"sesame", b"oxcl serve", hashlib.sha256).hexdigest()
NAME = '"} 1\n\\</script><img src=x onerror="document.title=1">'


def tool(name):
    beside_python = shutil.which(name, path=Path(sys.executable).parent)
    return shutil.which(name) or beside_python or pytest.skip(f"{name} is not on PATH")


def run(*words, check=True, env=None):
    command, env = list(map(str, words)), os.environ | (env or {})
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def until(attempt):
    end = time.monotonic() + DEADLINE
    while True:
        with contextlib.suppress(OSError):
            if found := attempt():
                return found
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.05)


def get(path, address=f"{HOST}:{PORT}"):
    request = urllib.request.Request(f"http://{address}{path}", headers={"Authorization": f"Bearer {TOKEN}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=DEADLINE) as page:
        return page.read().decode()


@pytest.fixture(scope="module")
def hung_job():
    """Three ranks. Rank 2 was stopped once, which made a slow call, and is now stopped for good."""
    env = {"OXCL_SERVE": HOST, "OXCL_SECRET": "sesame", "OXCL_HOST_ID": NAME, "OXCL_SLOW_CALL": "0.1"}
    words = ["bench", "all-reduce", "-n", "3", "--sizes", "4K", "--calls", "1000000"]
    env = os.environ | env | {"OXCL_PEER_TIMEOUT": "600"}

    def sums():
        own = json.loads(get("/dump"))["communicators"]
        return sum(of["count"] for comm in own for of in comm["statistics"] if of["kind"] == "all-reduce")

    with subprocess.Popen([tool("oxcl"), *words], env=env, stdout=subprocess.DEVNULL) as job:
        try:
            until(lambda: sums() > 20)
            pid = json.loads(get("/dump", f"{HOST}:{PORT + 2}"))["pid"]
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.5)
            before = sums()
            os.kill(pid, signal.SIGCONT)
            until(lambda: sums() > before + 20)
            os.kill(pid, signal.SIGSTOP)
            until(lambda: sums() == (time.sleep(0.5) or sums()))
            yield
        finally:
            job.kill()


@pytest.fixture(scope="module")
def mismatch(tmp_path_factory):
    """The dumps of four ranks, of which rank 2 has a longer buffer."""
    folder = tmp_path_factory.mktemp("dumps")
    script = 'exec "$0" bench all-reduce --sizes $((RANK == 2 ? 8192 : 4096))'
    env = {"OXCL_TRACE_DIR": str(folder), "OXCL_TRACE_FORMATS": "json,flight", "OXCL_HOST_ID": NAME}
    words = ["run", "-n", 4, "--grace", 60, "--", "sh", "-c", script, tool("oxcl")]
    assert "different call" in run(tool("oxcl"), *words, check=False, env=env).stderr
    return folder


@pytest.fixture
def generated(tmp_path, monkeypatch):
    pytest.importorskip("thrift")
    run(tool("thrift"), "--gen", "py", "-out", tmp_path, IDL)
    monkeypatch.syspath_prepend(tmp_path)
    return [importlib.import_module(f"comms_tracing.{name}") for name in ("CommsTracingService", "ttypes")]


@pytest.mark.parametrize("framing", ["TBufferedTransport", "TFramedTransport"])
def test_a_generated_thrift_client_reads_a_live_job(generated, hung_job, framing):
    from thrift.protocol import TBinaryProtocol
    from thrift.transport import TSocket, TTransport

    service, types = generated
    socket = TSocket.TSocket(HOST, PORT + 1)
    socket.setTimeout(DEADLINE * 1000)
    with contextlib.closing(getattr(TTransport, framing)(socket)) as transport:
        transport.open()
        client = service.Client(TBinaryProtocol.TBinaryProtocol(transport))
        state = client.getCommState(types.CommStateRequest(TOKEN, withEndpoints=True))
        assert (state.rank, state.worldSize, state.host, state.joined) == (1, 3, NAME, True)
        assert [each.port for each in state.endpoints] == [PORT, PORT + 1, PORT + 2]
        [world] = state.communicators
        assert (world.status, world.comm.size, world.failure) == ("alive", 3, None)

        [trace] = client.getCollTrace(types.CollTraceRequest(TOKEN, world.comm.id, limit=5)).traces
        [waiting] = trace.running
        seq = waiting.operation.seq
        assert (waiting.operation.kind, waiting.operation.bytes, waiting.endedNs) == (
            "all-reduce",
            4096,
            None,
        )
        assert [call.operation.seq for call in trace.past] == list(range(seq - 5, seq))
        assert world.collectivesBegun == seq + 1

        [proxy] = client.getProxyTrace(types.ProxyTraceRequest(TOKEN)).traces
        assert any(each.waitingFor != "nothing" and each.seq == seq for each in proxy.transfers)
        assert sum(each.sentBytes for each in proxy.traffic) >= 20 * 4096

        slow = client.getSlowColls(types.SlowCollsRequest(TOKEN, atLeastNs=100_000_000)).calls
        assert slow
        assert all(call.tookNs >= 100_000_000 for call in slow)

        for request in (types.CommStateRequest("wrong"), types.CommStateRequest(TOKEN, "no such id")):
            with pytest.raises(types.Refused):
                client.getCommState(request)


def test_the_rust_code_is_what_thrift_makes_of_the_idl(tmp_path):
    committed = (IDL.parent / "src/generated/comms_tracing.rs").read_text()
    version = run(tool("thrift"), "--version").stdout.split()[-1]
    if f"({version})" not in committed.splitlines()[0]:
        pytest.skip(f"the code was made by another version of thrift than {version}")
    run(tool("thrift"), "--gen", "rs", "-out", tmp_path, IDL)
    assert (tmp_path / "comms_tracing.rs").read_text() == committed


def test_prometheus_parses_the_metrics(hung_job):
    parser = pytest.importorskip("prometheus_client.parser")
    [group] = json.loads(get("/targets"))
    assert group["targets"] == [f"{HOST}:{PORT + rank}" for rank in range(3)]
    families = list(parser.text_string_to_metric_families(get("/metrics", group["targets"][1])))
    assert {family.type for family in families} == {"gauge", "counter", "summary"}
    samples = [sample for family in families for sample in family.samples]
    assert len({(each.name, *sorted(each.labels.items())) for each in samples}) == len(samples)

    def value(name, **labels):
        [found] = [each for each in samples if each.name == name and labels.items() <= each.labels.items()]
        return found.value

    assert value("oxcl_info", rank="1", host=NAME) == 1
    assert (value("oxcl_calls_running"), value("oxcl_comm_failed")) == (1, 0)
    assert value("oxcl_running_call_seconds") > 0.1
    assert (
        value("oxcl_calls_total", kind="all-reduce")
        == value("oxcl_call_seconds_count", kind="all-reduce")
        > 20
    )
    assert (
        0
        < value("oxcl_call_seconds", kind="all-reduce", quantile="0.5")
        < value("oxcl_longest_call_seconds", kind="all-reduce")
    )


@pytest.mark.parametrize("writer", ["ranks", "analyze"])
def test_torchfrtrace_names_the_faulty_rank(mismatch, tmp_path, writer):
    folder = mismatch / "flight" if writer == "ranks" else tmp_path
    if writer == "analyze":
        run(tool("oxcl"), "analyze", mismatch, "--flight-recorder", folder)
    done = run(tool("torchfrtrace"), folder)
    said = done.stdout + done.stderr
    culprits = {int(rank) for rank in re.findall(r"Culprit rank (\d+)", said)}
    # It takes whichever file it reads first to be right.
    first = next(os.walk(folder))[2][0]
    assert culprits == ({0, 1, 3} if first == "rank_2" else {2}), said
    assert "[[1024]]" in said
    assert "[[2048]]" in said


PROBE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
const seen = { title: document.title, images: document.images.length, rows: all("tr.rank td:first-child"),
  hosts: all("td.host"), accused: all("tr.accused td:first-child"), odd: all("tr.accused .odd"),
  evidence: all("#evidence li"), fetched: performance.getEntriesByType("resource").length };
const filter = document.getElementById("filter");
filter.value = "0 2-3";
filter.dispatchEvent(new Event("input"));
seen.filtered = all("tr.rank td:first-child");
document.querySelector("tr.accused").click();
seen.history = all("tr.history tr");
seen.errors = errors;
document.body.append(Object.assign(document.createElement("pre"), { textContent: JSON.stringify(seen) }));
</script>"""
CATCH = "<script>const errors = []; onerror = (message) => errors.push(message);</script>"


def test_the_page_works_in_chromium(mismatch, tmp_path):
    chromium, page = tool("chromium"), tmp_path / "page.html"
    verdict = json.loads(run(tool("oxcl"), "analyze", mismatch, "--json", "--html", page).stdout)
    assert (verdict["verdict"], verdict["ranks"], verdict["hosts"]) == ("mismatch", [2], [NAME])
    page.write_text(page.read_text().replace("<body>", "<body>" + CATCH, 1) + PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags = [*flags.split(), "disable-component-update", "dump-dom", f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["no-sandbox"] * (os.geteuid() == 0)
    shown = run(chromium, *(f"--{flag}" for flag in flags), page.as_uri()).stdout
    seen = json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", shown, re.DOTALL)[1]))
    assert (seen["errors"], seen["images"], seen["fetched"]) == ([], 0, 0)
    assert seen["title"].split() == verdict["summary"].split()
    assert seen["evidence"] == [f"{line}." for line in verdict["evidence"]]
    assert (seen["rows"], seen["accused"], seen["odd"]) == (["2", "0", "1", "3"], ["2"], ["differs"])
    assert seen["hosts"] == [NAME] * 4
    assert seen["filtered"] == ["0", "2", "3"]
    assert "2048 x f32" in seen["history"][-1]
