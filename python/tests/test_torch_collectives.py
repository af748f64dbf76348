"""Each call against what one process computes from all ranks' inputs."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

from ranks import torch_ranks

SIZE = 3
RANKS = range(SIZE)
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64]
OTHERS = [torch.bool, torch.int16, torch.uint16, torch.complex64, torch.complex128, torch.float8_e4m3fnuz]


def numbers(seed, *shape):
    return torch.randint(1, 6, shape, generator=torch.Generator().manual_seed(seed))


def raw(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8).tolist()


def call(function, *args, async_op, **kwargs):
    work = function(*args, async_op=async_op, **kwargs)
    assert work.wait() if async_op else work is None


@torch_ranks(SIZE)
def test_reductions_of_every_type(rank, device):
    arithmetic = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
    bitwise = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
    for dtype in FLOATS + INTEGERS:
        for name, combine in (
            arithmetic | {"AVG": torch.add} | (bitwise if dtype in INTEGERS else {})
        ).items():
            exact = functools.reduce(combine, [numbers(r, 37) for r in RANKS])
            expected = (exact.double() / SIZE if name == "AVG" else exact).to(dtype)
            tensor = numbers(rank, 37).to(dtype).to(device)
            dist.all_reduce(tensor, getattr(ReduceOp, name))
            assert raw(tensor) == raw(expected), (dtype, name)

    tensor = torch.full((5,), 2.0, device=device)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(rank + 0.5))
    assert tensor.tolist() == [9.0] * 5


@torch_ranks(SIZE)
def test_bool_and_complex(rank, device):
    table = torch.tensor(list(itertools.product([False, True], repeat=SIZE)))
    any_, all_, odd = table.any(1), table.all(1), table.sum(1) % 2 == 1
    truths = {"SUM": any_, "MAX": any_, "BOR": any_, "PRODUCT": all_, "MIN": all_, "BAND": all_, "BXOR": odd}
    for name, expected in truths.items():
        tensor = table[:, rank].clone().to(device)
        dist.all_reduce(tensor, getattr(ReduceOp, name))
        assert raw(tensor) == raw(expected), name

    for op, expected in [(ReduceOp.SUM, 3 + 6j), (ReduceOp.AVG, 1 + 2j)]:
        tensor, part = torch.full((SIZE,), rank + 2j, device=device), torch.full((1,), 0j, device=device)
        dist.reduce_scatter_tensor(part, tensor, op)
        dist.all_reduce(tensor, op)
        assert tensor.tolist() + part.tolist() == [expected] * (SIZE + 1)
    with pytest.raises(ValueError, match="complex"):
        dist.reduce_scatter_tensor(part, tensor, ReduceOp.MAX)

    lazy = torch.full((2,), 1 + 1j, device=device).conj()
    dist.all_to_all(got := [torch.full((2,), 0j, device=device) for _ in RANKS], [lazy.resolve_conj()] * SIZE)
    dist.group.WORLD.allgather(got[::-1], lazy).wait()
    assert torch.cat(got).tolist() == [1 - 1j] * 2 * SIZE


@torch_ranks(SIZE)
def test_values_that_gloo_gets_wrong(rank, device):
    def reduced(values, dtype, op=ReduceOp.SUM):
        tensor = torch.full((6,), values[rank], dtype=dtype, device=device)
        dist.all_reduce(tensor, op)
        return tensor

    assert reduced([60000] * 3, torch.float16, ReduceOp.AVG).tolist() == [60000] * 6
    assert reduced([60000, 60000, -60000], torch.float16).tolist() == [60000] * 6
    assert reduced([256, 1, 1], torch.bfloat16).tolist() == [258] * 6
    assert reduced([1, float("nan"), 3], torch.float32, ReduceOp.MAX).isnan().all()
    assert reduced([1, 2, 4], torch.int32, ReduceOp.AVG).tolist() == [2] * 6


@torch_ranks(SIZE)
def test_any_type_moves_bit_for_bit(rank, device):
    for dtype in FLOATS + INTEGERS + OTHERS:

        def of(r, dtype=dtype):
            patterns = (torch.arange(256) + r) % (2 if dtype == torch.bool else 256)
            return patterns.to(torch.uint8).view(dtype).to(device)

        dist.broadcast(tensor := of(rank), 1)
        dist.all_gather(gathered := [of(9) for _ in RANKS], of(rank))
        requests = [dist.isend(of(rank), (rank + 1) % SIZE), dist.irecv(passed := of(9), (rank - 1) % SIZE)]
        assert all(request.wait() for request in requests)
        expected = [of(1), *map(of, RANKS), of((rank - 1) % SIZE)]
        assert list(map(raw, [tensor, *gathered, passed])) == list(map(raw, expected)), dtype


@pytest.mark.parametrize("layout", ["contiguous", "column", "empty", "large"])
@torch_ranks(SIZE)
def test_every_collective(rank, device, layout):
    count, matrices = {"empty": 0, "large": 300_001}.get(layout, 5), []

    def place(values):
        if layout != "column":
            return values.to(device, copy=True)
        matrices.append(torch.full((len(values), 3), -7.0, device=device))
        return matrices[-1][:, 1].copy_(values)

    def of(r, part=0, times=1):
        return numbers(10 * r + part, count * times).float()

    def blank(times=1):
        return place(torch.zeros(count * times))

    def same(tensors, expected):
        assert torch.equal(torch.cat(tensors).cpu(), torch.cat(expected))

    for async_op in (False, True):
        run = functools.partial(call, async_op=async_op)
        everyone, total = [of(r) for r in RANKS], sum(map(of, RANKS))
        run(dist.all_reduce, tensor := place(of(rank)))
        same([tensor], [total])
        run(dist.reduce, tensor := place(of(rank)), 2)
        same([tensor], [total if rank == 2 else of(rank)])
        run(dist.broadcast, tensor := place(of(rank)), 1)
        same([tensor], [of(1)])
        run(dist.all_gather_into_tensor, tensor := blank(SIZE), place(of(rank)))
        same([tensor], everyone)
        run(dist.all_gather, parts := [blank(r) for r in RANKS], place(of(rank, times=rank)))
        same(parts, [of(r, times=r) for r in RANKS])
        parts = [place(of(rank)) for _ in RANKS]
        run(dist.all_gather, parts, parts[rank])
        same(parts, everyone)
        run(dist.gather, place(of(rank)), parts := [blank() for _ in RANKS] if rank == 1 else None, 1)
        same(parts or everyone, everyone)
        dist.group.WORLD.gather_single(tensor := blank(SIZE), place(of(rank)), 1).wait()
        same([tensor], everyone if rank == 1 else [torch.zeros(count * SIZE)])
        run(dist.scatter, tensor := blank(), list(map(place, everyone)) if rank == 2 else None, 2)
        same([tensor], [of(rank)])

        outgoing, incoming = [of(rank, r) for r in RANKS], [of(r, rank) for r in RANKS]
        run(dist.reduce_scatter, tensor := blank(), list(map(place, outgoing)))
        same([tensor], [sum(incoming)])
        run(dist.reduce_scatter_tensor, tensor := blank(), place(torch.cat(outgoing)))
        same([tensor], [sum(incoming)])
        run(dist.all_to_all_single, tensor := blank(SIZE), place(torch.cat(outgoing)))
        same([tensor], incoming)
        # Allocated in turn, so that the inputs lie between the outputs.
        pairs = [(blank(), place(part)) for part in outgoing]
        run(dist.all_to_all, parts := [pair[0] for pair in pairs], [pair[1] for pair in pairs])
        same(parts, incoming)
        sizes, source = [count * r for r in RANKS], place(torch.cat([of(rank, r, r) for r in RANKS]))
        run(dist.all_to_all_single, tensor := blank(SIZE * rank), source, [count * rank] * SIZE, sizes)
        same([tensor], [of(r, rank, rank) for r in RANKS])
        run(dist.barrier)

    tensor = blank()
    ops = [
        dist.P2POp(dist.irecv, tensor, (rank - 1) % SIZE),
        dist.P2POp(dist.isend, place(of(rank)), (rank + 1) % SIZE),
    ]
    assert all(work.wait() for work in dist.batch_isend_irecv(ops))
    same([tensor], [of((rank - 1) % SIZE)])
    assert all((matrix[:, ::2] == -7).all() for matrix in matrices)


@torch_ranks(SIZE)
def test_contiguous_tensors_are_not_copied(rank):
    tensor, parts = torch.ones(6), [torch.ones(6) for _ in RANKS]
    whole, others = torch.ones(6 * SIZE), [torch.ones(6) for _ in RANKS]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
        dist.all_gather(parts, tensor)
        dist.all_gather_into_tensor(whole, tensor)
        dist.reduce_scatter(tensor, parts)
        dist.all_to_all(others, parts)
    names = [event.name for event in profile.events()]
    assert not [name for name in names if name.startswith("aten::")]
    ours = sorted(name for name in names if name.startswith("oxcl:") and name != "oxcl:wait")
    assert ours == [
        f"oxcl:{name}" for name in ["all_gather"] * 2 + ["all_reduce"] * 2 + ["all_to_all", "reduce_scatter"]
    ]


@torch_ranks(SIZE)
def test_sparse_tensors(rank, device):
    def of(r, shape, sparse_dims):
        dense = numbers(r, *shape).float()
        held = numbers(r + 5, *shape[:sparse_dims]) < (0 if r == 1 else 3)
        sparse = (dense * held.view(*held.shape, *[1] * (len(shape) - sparse_dims))).to_sparse(sparse_dims)
        # Every index twice, as in the gradient of an embedding.
        return torch.sparse_coo_tensor(
            sparse.indices().repeat(1, 2), torch.cat([sparse.values()] * 2), shape, check_invariants=True
        )

    for (shape, dims), async_op in itertools.product(
        [((40, 4), 1), ((6, 7), 2), ((5, 6, 2), 2)], (False, True)
    ):
        call(dist.all_reduce, tensor := of(rank, shape, dims).to(device), async_op=async_op)
        assert tensor.is_sparse and tensor.is_coalesced() and tensor.device.type == device
        assert torch.equal(tensor.to_dense().cpu(), sum(of(r, shape, dims).to_dense() for r in RANKS))
    assert dist.group.WORLD.communicator.recent_calls()[-1].kind == "sparse-all-reduce"

    dist.all_reduce(tensor := of(1, (40, 4), 1).to(device))
    assert tensor._nnz() == 0
    huge = torch.sparse_coo_tensor([[2**40 + rank]], [3.0], (2**41,), device=device, check_invariants=True)
    dist.all_reduce(huge, ReduceOp.AVG)
    assert (huge.indices().tolist(), huge.values().tolist()) == ([[2**40 + r for r in RANKS]], [1.0] * SIZE)


@torch_ranks(SIZE)
def test_coalesced_and_functional_calls(rank, device):
    group = dist.group.WORLD
    for coalescing_device in (None, torch.device(device)):
        tensors = [torch.ones(2, device=device), torch.ones(3, dtype=torch.int64, device=device)]
        with dist._coalescing_manager(device=coalescing_device, async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        assert [tensor.tolist() for tensor in tensors] == [[SIZE] * 2, [SIZE] * 3]
    assert len(dist.all_reduce_coalesced([tensors[0], tensors[0] + 1], async_op=True).wait()) == 2

    own, everyone = torch.tensor([float(rank)], device=device), [float(r) for r in RANKS]
    gathered = functional.all_gather_tensor(own, 0, group)
    assert functional.reduce_scatter_tensor(gathered, "sum", 0, group).tolist() == [rank * SIZE]
    assert functional.all_to_all_single(gathered, None, None, group).tolist() == [rank] * SIZE
    assert functional.broadcast(own, 2, group).tolist() == [2]
    dist.all_reduce(wrapped := functional.all_reduce(own, "max", group))
    assert wrapped.tolist() == [2 * SIZE]

    ops, out = torch.ops._c10d_functional, torch.empty(SIZE, device=device)
    assert (
        ops.wait_tensor(ops.all_gather_into_tensor_out(own, SIZE, group.group_name, out=out)).tolist()
        == everyone
    )
    gloo, out = dist.new_group(backend="gloo"), torch.empty(SIZE)
    assert (
        ops.wait_tensor(ops.all_gather_into_tensor_out(own.cpu(), SIZE, gloo.group_name, out=out)).tolist()
        == everyone
    )


@torch_ranks(SIZE)
def test_objects_subgroups_and_short_forms(rank):
    dist.all_gather_object(objects := [None] * SIZE, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * r} for r in RANKS]

    pair = dist.new_group([0, 2], pg_options={"algorithm": "ring"})
    if rank != 1:
        dist.all_reduce(tensor := torch.tensor([rank + 1]), group=pair)
        assert tensor.item() == 4 and "ring" in pair.communicator.recent_calls()[-1].description
        dist.destroy_process_group(pair)

    group, tensor = dist.group.WORLD, torch.tensor([rank])
    group.allreduce(tensor, ReduceOp.MAX).wait()
    group.reduce(tensor, 1).wait()
    group.broadcast(tensor, root=1).wait()
    assert group.allreduce([tensor]).get_future().wait()[0].item() == 2 * SIZE * SIZE
    group.monitored_barrier()

    if rank == 0:
        assert sorted((dist.recv(tensor, tag=4), tensor.item()) for _ in range(2)) == [(1, 10), (2, 20)]
    else:
        dist.send(torch.tensor([10 * rank]), 0, tag=4)


@torch_ranks(SIZE)
def test_refused_arguments_change_nothing(rank):
    tensor, parts = torch.ones(4), [torch.ones(4) for _ in RANKS]
    group, shifted = dist.group.WORLD, torch.ones(4 * SIZE + 1)
    refusals = {
        "int16 elements can be moved, but not reduced": lambda: dist.all_reduce(tensor.short()),
        "avg is not defined for bool": lambda: dist.all_reduce(tensor.bool(), ReduceOp.AVG),
        "needs an integer type": lambda: dist.all_reduce(tensor, ReduceOp.BAND),
        "needs 12": lambda: dist.all_gather_into_tensor(torch.ones(11), tensor),
        "holds float32, but another int32": lambda: dist.all_gather_into_tensor(torch.ones(12).int(), tensor),
        "2 parts, but there are 3 ranks": lambda: dist.all_gather(parts[:2], tensor),
        "two parts of the output overlap": lambda: dist.all_gather([parts[0]] * SIZE, tensor),
        "overlap, but are not in place": lambda: dist.all_gather(list(shifted[1:].chunk(SIZE)), shifted[:4]),
        "4 rows do not divide": lambda: dist.all_to_all_single(parts[0], tensor),
        "do not make up a buffer of 4": lambda: dist.all_to_all_single(
            parts[0], tensor, [1, 1, 1], [2, 1, 1]
        ),
        "only all_reduce takes a sparse": lambda: dist.broadcast(tensor.to_sparse(), 0),
        "sum or avg": lambda: dist.all_reduce(tensor.to_sparse(), ReduceOp.MAX),
        "only cpu and cuda": lambda: dist.all_reduce(tensor.to("meta")),
        "one tensor for each process": lambda: dist.group.WORLD.allreduce(parts),
        "tag -1": lambda: dist.send(tensor, (rank + 1) % SIZE, tag=-1),
        "root 7 is out of range": lambda: dist.group.WORLD.broadcast(tensor, 7),
        "int16 elements can be moved": lambda: group.allreduce_coalesced([tensor, tensor.short()]),
        "but needs 12": lambda: group.reduce_scatter_tensor_coalesced([tensor] * 2, [shifted[1:], shifted]),
    }
    for text, refused in refusals.items():
        with pytest.raises(dist.DistBackendError, match=text):
            refused()
    dist.all_reduce(tensor)
    assert tensor.tolist() == [SIZE] * 4

    with pytest.raises(dist.DistBackendError, match=r"overlap.*the 1 before it") as caught:
        group.allgather_into_tensor_coalesced([torch.ones(12), shifted[1:]], [tensor, shifted[:4]])
    assert not isinstance(caught.value, ValueError)

    def accepts(method, tensors, op):
        try:
            return method(tensors, op).wait()
        except ValueError:
            return False

    # What a coalesced call checks beforehand is what the engine would say.
    ops = [getattr(ReduceOp, name) for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")]
    for dtype, op in itertools.product(FLOATS + INTEGERS + OTHERS, [*ops, dist._make_nccl_premul_sum(0.5)]):
        pair = [torch.zeros(2, dtype=dtype) for _ in range(2)]
        expected = accepts(group.allreduce, pair[:1], op)
        assert accepts(group.allreduce_coalesced, pair, op) == expected, (dtype, op)


@torch_ranks(2)
def test_only_a_plain_blocking_sum_takes_the_short_way(rank):
    group, tensor = dist.group.WORLD, torch.ones(2)
    with mock.patch.object(group, "_all_reduce", wraps=group._all_reduce) as long_way:
        dist.all_reduce(tensor)
        assert (tensor.tolist(), long_way.call_count) == ([2, 2], 0)
        dist.all_reduce(tensor, ReduceOp.PRODUCT)
        dist.all_reduce(tensor, async_op=True).wait()
        assert (tensor.tolist(), long_way.call_count) == ([8, 8], 2)
