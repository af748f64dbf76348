import os
import signal
from importlib.util import find_spec

import pytest
import torch

# Ranks are forked from this process, so nothing here may start the CUDA driver.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
pytest.register_assert_rewrite("ranks")
# A shell starts background jobs with SIGINT ignored, and the ranks of the Ctrl-C tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.device_count():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def library(device):
    """The name of the array library for the device."""
    if device == "cuda" and not find_spec("cupy"):
        pytest.skip("no CuPy")
    return "cupy" if device == "cuda" else "numpy"
