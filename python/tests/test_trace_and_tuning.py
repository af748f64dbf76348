import contextlib
import json
import os
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import oxcl
from ranks import fork_ranks, plain_ranks, torch_ranks, until


def algorithm_of(comm, nbytes):
    comm.all_reduce(np.zeros(nbytes, np.uint8))
    return comm.trace()["collectives"][-1]["shape"]["algorithm"]


@plain_ranks(2)
def test_a_trace_shows_past_running_and_queued_calls(comm):
    side = comm.subgroup([0, 1])
    oxcl.training.set_step(7)
    comm.set_name("data")
    comm.all_reduce(np.ones(256, np.float32))
    if comm.rank == 1:
        side.barrier()
    started = [comm.start.barrier(), comm.start.broadcast(np.ones(1), 0)]
    if comm.rank == 0:
        until(
            lambda: [call["state"] for call in comm.trace()["collectives"]] == ["done", "running", "queued"]
        )
        state = oxcl.trace.lookup(comm.id)
        first = state["collectives"][0]
        assert (state["name"], first["step"], first["shape"]["bytes"]) == ("data", 7, 1024)
        assert first["enqueued"] <= first["started"] <= first["ended"]
        assert {each["kind"]: each["count"] for each in state["statistics"]}["all-reduce"] == 1
        side.barrier()
    for pending in started:
        pending.wait()
    side.close()
    listed = {each["id"]: each["status"] for each in oxcl.trace.dump_all()["communicators"]}
    assert (oxcl.trace.count(), listed[side.id]) == (2, "closed")
    assert oxcl.trace.lookup("no such id") is None


def test_a_dump_is_written_on_request(tmp_path):
    def main(_):
        with pytest.raises(oxcl.InvalidArgumentError, match="OXCL_TRACE_DIR"):
            oxcl.trace.write()
        os.environ["OXCL_TRACE_DIR"] = str(tmp_path)
        comm = oxcl.Communicator()
        (file,) = oxcl.trace.write().glob("*.json")
        assert json.loads(file.read_text())["communicators"][0]["id"] == comm.id

    fork_ranks(1, main)


@torch_ranks(2)
def test_process_groups_are_traced_under_their_names(rank):
    group = dist.new_group([0, 1])
    dist.all_reduce(torch.ones(2), group=group)
    state = group.communicator.trace()
    assert (state["name"], state["collectives"][-1]["shape"]["kind"]) == (group.group_name, "all-reduce")


@plain_ranks(2)
def test_hints_files_and_overrides_change_the_recorded_algorithm(comm, tmp_path):
    tuning, file = comm.tuning, tmp_path / f"rules{comm.rank}.csv"
    file.write_text("allreduce,0,1K,tree,simple,-1,-1,-1\n")
    usual = algorithm_of(comm, 8)
    tuning.load_file(file)
    assert algorithm_of(comm, 1024) == "tree"
    tuning.set_hint("algorithm", "two-shot")
    assert (algorithm_of(comm, 8), tuning.get_hint("algorithm")) == ("two-shot", "two-shot")
    tuning.set_override("all-reduce", 0, 100, algorithm="ring")
    assert [algorithm_of(comm, size) for size in (100, 101)] == ["ring", "two-shot"]
    answer = tuning.explain("all-reduce", 100, dtype="uint8")
    assert answer.algorithm == "ring"
    assert answer.reasons["algorithm"] in str(answer)

    tuning.reset_override("all-reduce")
    tuning.clear_hints()
    file.write_text("")
    tuning.load_file(file)
    assert (tuning.overrides(), algorithm_of(comm, 8)) == ([], usual)
    with pytest.raises(oxcl.InvalidArgumentError, match="unknown algorithm"):
        tuning.set_override("all-reduce", algorithm="rign")


def test_a_resumed_job_chooses_alike(tmp_path):
    path = tmp_path / "oxcl.checkpoint"

    def before(_):
        oxcl.training.set_step(41)
        oxcl.hints.set("protocol", "simple")
        oxcl.tuning.set_override("all-reduce", max_bytes=64, algorithm="tree")
        oxcl.tuning.save_checkpoint(path)

    def after(_):
        (damaged := tmp_path / "damaged").write_bytes(path.read_bytes()[:-9])
        with pytest.raises(oxcl.Error, match="damaged"):
            oxcl.tuning.load_checkpoint(damaged)
        assert oxcl.tuning.explain("all-reduce", 8, ranks=4).protocol == "ll"
        oxcl.tuning.load_checkpoint(path)
        assert (oxcl.training.current().step, oxcl.hints.get("protocol")) == (41, "simple")
        assert algorithm_of(oxcl.Communicator(), 64) == "tree"
        assert "tree" in oxcl.tuning.algorithms()
        assert oxcl.__version__ in oxcl.build_info()

    fork_ranks(1, before)
    fork_ranks(1, after)


@plain_ranks(2)
def test_a_close_reports_a_mismatch_while_another_thread_reads_traces(comm):
    def poll():
        with contextlib.suppress(oxcl.InvalidArgumentError):
            while True:
                comm.trace()

    threading.Thread(target=poll, daemon=True).start()
    with pytest.raises(oxcl.FaultError, match="root"):
        comm.broadcast(np.ones(1), comm.rank)
        comm.close()
