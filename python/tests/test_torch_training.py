"""Each kind of parallel training reaches the weights of one process that sees the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from ranks import torch_ranks

STEPS, BATCH, WIDTH = 4, 16, 24
sizes = pytest.mark.parametrize("size", [2, 4])


def network(device, hidden=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH), nn.Tanh()).to(device)


def batches(device, rank=0, size=1, tokens=False):
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        inputs, targets = torch.randn(2, BATCH, WIDTH, generator=generator)
        inputs = torch.randint(50, (BATCH,), generator=generator) if tokens else inputs
        yield inputs.chunk(size)[rank].to(device), targets.chunk(size)[rank].to(device)


def train(model, data, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5)
    for inputs, targets in data:
        optimizer.zero_grad()
        mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def assert_same_weights(model, reference, tolerance=1e-5):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        ours = ours.full_tensor() if isinstance(ours, DTensor) else ours
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def assert_checkpoint_restores(model, reference, folder):
    checkpoint.save(get_model_state_dict(model), checkpoint_id=folder / "blocking")
    checkpoint.async_save(get_model_state_dict(model), checkpoint_id=folder / "async").result()
    for name in ("blocking", "async"):
        for parameter in model.parameters():
            parameter.detach().zero_()
        checkpoint.load(state := get_model_state_dict(model), checkpoint_id=folder / name)
        set_model_state_dict(model, state)
        assert_same_weights(model, reference)


@sizes
@torch_ranks()
def test_ddp(rank, size, device, tmp_path):
    # Wide enough for buckets that are too large for the path of small calls.
    def wide():
        return network(device, hidden=1 << 15 if device == "cuda" else 64)

    def slow(model):
        return torch.optim.SGD(model.parameters(), lr=0.002 if device == "cuda" else 0.5)

    reference = train(model := wide(), batches(device), slow(model))
    assert not torch.allclose(reference[2].bias, wide()[2].bias, atol=2e-5, rtol=0)
    for options in [
        {},
        {"find_unused_parameters": True},
        {"static_graph": True, "gradient_as_bucket_view": True},
    ]:
        model = wide()
        model[0].bias.data += rank  # The first broadcast undoes this.
        model = DistributedDataParallel(model, **options)
        assert_same_weights(train(model, batches(device, rank, size), slow(model)), reference)
    assert_checkpoint_restores(model, reference, tmp_path)


@torch_ranks(2)
def test_ddp_with_hooks_zero_and_uneven_inputs(rank, device):
    reference = train(network(device), batches(device))
    for hook, tolerance in [(default_hooks.allreduce_hook, 1e-5), (default_hooks.fp16_compress_hook, 1e-3)]:
        model = DistributedDataParallel(network(device))
        model.register_comm_hook(None, hook)
        assert_same_weights(train(model, batches(device, rank, 2)), reference, tolerance)

    model = DistributedDataParallel(network(device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5)
    assert_same_weights(train(model, batches(device, rank, 2), optimizer), reference)

    model = DistributedDataParallel(network(device))
    with model.join(divide_by_initial_world_size=False):
        train(model, list(batches(device))[: STEPS - 2 * rank])
    assert_same_weights(model, reference)


@torch_ranks(2)
def test_ddp_with_sparse_gradients(rank, device):
    def embedder():
        rest = network(device)
        return nn.Sequential(nn.Embedding(50, WIDTH, sparse=True).to(device), rest)

    model = train(DistributedDataParallel(embedder()), batches(device, rank, 2, tokens=True))
    assert_same_weights(model, train(embedder(), batches(device, tokens=True)))
    assert "sparse-all-reduce" in [call.kind for call in dist.group.WORLD.communicator.recent_calls()]


@pytest.mark.parametrize(("size", "shape"), [(2, (2,)), (4, (4,)), (4, (2, 2))])
@torch_ranks()
def test_fsdp2(rank, size, shape, device, tmp_path):
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    reference, model = train(network(device, 63), batches(device)), network(device, 63)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    assert_same_weights(train(model, batches(device, rank, size)), reference)
    assert_checkpoint_restores(model, reference, tmp_path)


@torch_ranks(2)
def test_tensor_parallelism(rank, device, tmp_path):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(device), init_device_mesh(device, (2,)), plan)
    reference = train(network(device), batches(device))
    assert_same_weights(train(model, batches(device)), reference)
    assert_checkpoint_restores(model, reference, tmp_path)


@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
@torch_ranks(2)
def test_pipelining(rank, device, schedule, tmp_path):
    own = slice(2 * rank, 2 * rank + 2)
    reference, stage = train(network(device), batches(device))[own], copy.deepcopy(network(device)[own])
    pipeline = schedule(PipelineStage(stage, rank, 2, next(stage.parameters()).device), 4, loss_fn=mse_loss)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.5)
    for inputs, targets in batches(device):
        optimizer.zero_grad()
        pipeline.step(inputs) if rank == 0 else pipeline.step(target=targets)
        optimizer.step()
    assert_same_weights(stage, reference)
    assert_checkpoint_restores(stage, reference, tmp_path)


@torch_ranks(2)
def test_compiled_collectives(rank):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(tensor):
        tensor = tensor * 2
        dist.all_reduce(tensor)
        return tensor + 1

    assert step(torch.tensor([rank + 1.0])).item() == 7


@torch_ranks(2)
def test_power_sgd_keeps_the_ranks_alike_with_several_buckets(rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))), bucket_cap_mb=0.02)
    model.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )
    torch.manual_seed(rank)
    train(model, (torch.randn(2, 8, 64) for _ in range(8)))
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.broadcast(first := weights.clone(), 0)
    assert torch.equal(weights, first)
