"""Runs part of PyTorch's own `distributed_test` on a backend, and prints each test's outcome as JSON.

usage: torch_suite.py collectives|all-to-all|ddp BACKEND RANKS

The suite picks its tests by the backend's name. So it is told "gloo", or "mpi" for the all-to-all tests that
only MPI runs on the CPU, and BACKEND takes that name's place when the group is made.
"""

import json
import multiprocessing
import os
import re
import sys
import tempfile
import unittest

part, backend, ranks = sys.argv[1:]
folder = tempfile.TemporaryDirectory()
os.environ.update(BACKEND="mpi" if part == "all-to-all" else "gloo", WORLD_SIZE=ranks, TEMP_DIR=folder.name)
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
del sys.argv[1:]

import torch.distributed as dist  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

DDP = r"ddp|DDP|DistributedDataParallel|DistributedSampler|SyncBatchNorm"
# These need a GPU or another library, and PyTorch refuses `monitored_barrier` on any backend but Gloo.
LEFT_OUT = "cuda|nccl|gpu|ucc|monitored_barrier"
PATTERNS = {"collectives": f"^(?!.*({DDP}))", "all-to-all": "^test_all_to_all", "ddp": DDP}


def init_process_group(*args, init=dist.init_process_group, **kwargs):
    init(*args[1:], **kwargs | {"backend": backend})
    assert dist.group.WORLD.name() == backend


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # This test compares the group's name with the one asked for.
        suite.BACKEND = backend if self._testMethodName == "test_get_backend" else os.environ["BACKEND"]
        self._start_processes(multiprocessing.get_context("fork").Process)


dist.init_process_group = init_process_group
outcomes = {}
for name in unittest.defaultTestLoader.getTestCaseNames(Suite):
    if re.search(PATTERNS[part], name) and not re.search(LEFT_OUT, name, re.IGNORECASE):
        unittest.TestSuite([Suite(name)]).run(result := unittest.TestResult())
        problems = [text for _, text in result.failures + result.errors]
        outcomes[name] = problems[0][-1500:] if problems else "skipped" if result.skipped else "passed"
print(json.dumps(outcomes))
