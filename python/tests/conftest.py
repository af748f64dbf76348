import pytest
import torch

pytest.register_assert_rewrite("ranks")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    # Unlike `is_available`, this leaves CUDA usable after a fork.
    if request.param == "cuda" and not torch.cuda.device_count():
        pytest.skip("no GPU")
    return request.param
