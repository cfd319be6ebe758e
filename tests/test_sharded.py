import math
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from shardflow import sharded
from tests.support.ranks import run_ranks


def random_call(rng, ndim):
    name = rng.choice(["sum", "mean", "var", "all", "softmax"])
    dims = [dim - ndim * rng.randrange(2) for dim in rng.sample(range(ndim), rng.randint(1, ndim))]
    if name == "softmax":
        return name, dims[0], {}
    options = {"keepdim": rng.random() < 0.5} | ({"correction": rng.choice([0, 1, 2.5])} if name == "var" else {})
    return name, rng.choice([None, dims[0], tuple(dims), dims]), options


def random_sizes(rng, length):
    cuts = [0, *sorted(rng.randint(0, length) for _ in range(dist.get_world_size() - 1)), length]
    return torch.tensor(cuts).diff().tolist()


def own(tensor, sizes, dim):
    return tensor.split(sizes, dim)[dist.get_rank()]


def messages():
    return dist.group.WORLD._get_sequence_number_for_group()


def check_random_case(seed, device="cpu"):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice([0, 1, 2, 3, 5, 5, 7, 7]) for _ in range(rng.randint(1, 3))]
    name, dim, options = random_call(rng, len(shape))
    cut = rng.randrange(len(shape))
    sizes = random_sizes(rng, shape[cut])
    whole = torch.randn(shape, dtype=torch.float64, device=device)
    whole = whole < 1.3 if name == "all" else whole.requires_grad_()
    piece = own(whole, sizes, cut).detach().requires_grad_(whole.requires_grad)

    before = messages()
    result = getattr(sharded, name)(piece, dim, shard_dim=cut - len(shape) * rng.randrange(2), **options)
    oracle = getattr(torch, name)(whole, dim=dim, **options)
    reduced = range(len(shape)) if dim is None else (torch.tensor(dim).reshape(-1) % len(shape)).tolist()
    assert cut in reduced or messages() == before

    def mine(tensor):
        if name == "softmax" or (cut not in reduced and options["keepdim"]):
            return own(tensor, sizes, cut)
        return tensor if cut in reduced else own(tensor, sizes, cut - sum(each < cut for each in reduced))

    assert_close(result, mine(oracle), equal_nan=True)
    if whole.requires_grad and oracle.isfinite().all():
        weights = torch.randn_like(oracle)
        (gradient,) = torch.autograd.grad((result**2 * mine(weights)).sum(), piece, create_graph=True)
        (expected,) = torch.autograd.grad((oracle**2 * weights).sum(), whole, create_graph=True)
        assert_close(gradient, own(expected, sizes, cut))
        (gradient**2).sum().backward()
        (expected**2).sum().backward()
        assert_close(piece.grad, own(whole.grad, sizes, cut))


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_results_and_two_orders_of_gradient_equal_torch_on_the_whole_tensor(world_size):
    def work():
        with warnings.catch_warnings(action="ignore"):  # torch warns of too few degrees of freedom
            for seed in range(200):
                try:
                    check_random_case(1000 * world_size + seed)
                except AssertionError as error:
                    raise AssertionError(f"seed {1000 * world_size + seed}: {error}") from error

    run_ranks(world_size, work)


def test_with_no_process_group_the_piece_is_the_whole():
    x = torch.arange(6.0).reshape(2, 3)
    assert_close(sharded.var(x, 0), x.var(0))
    assert_close(sharded.softmax(x, 0), x.softmax(0))
    assert_close(sharded.sum(torch.tensor(2.0)), torch.tensor(2.0))
    assert_close(sharded.all(x, ()), x.all(()))
    assert sharded.share(x) is x


def test_dtypes_and_extreme_values_follow_torch():
    def work():
        torch.manual_seed(0)
        noise = torch.randn(9, 4)
        masked = noise.masked_fill(torch.arange(9)[:, None] < 2, -math.inf)
        masked[:, 0], masked[3, 1], masked[4, 2] = -math.inf, math.nan, 1e30
        cases = [
            *((name, noise.to(dtype)) for name in ("sum", "mean", "var", "softmax") for dtype in HALVES),
            *((name, torch.complex(noise, noise.flip(0))) for name in ("sum", "mean", "var")),
            *((name, (noise * 50).to(dtype)) for name in ("sum", "all") for dtype in INTEGERS),
            *((name, masked) for name in ("sum", "mean", "var", "softmax", "all")),
            ("sum", torch.full((9, 4), 2**59 + 1)),
            ("mean", torch.full((9, 4), 60_000, dtype=torch.float16)),
            ("var", noise + 1e6),
            ("var", noise.double() + 1e8),
        ]
        for name, whole in cases:
            expected = getattr(torch, name)(whole, 0)
            expected = own(expected, [2, 0, 7], 0) if name == "softmax" else expected
            assert_close(getattr(sharded, name)(own(whole, [2, 0, 7], 0), 0), expected, equal_nan=True)

    run_ranks(3, work)


HALVES = [torch.float16, torch.bfloat16]
INTEGERS = [torch.bool, torch.uint8, torch.int16]


def test_a_shared_result_carries_gradients_back_into_every_piece():
    def work():
        torch.manual_seed(0)
        whole, weights = torch.randn(7, 3, requires_grad=True), torch.randn(7, 3)
        (((whole - whole.mean(0)) / whole.var(0).sqrt()) * weights).sum().backward()
        x = own(whole, [5, 0, 2], 0).detach().requires_grad_()
        normal = (x - sharded.share(sharded.mean(x, 0))) / sharded.share(sharded.var(x, 0).sqrt())
        sharded.sum(normal * own(weights, [5, 0, 2], 0)).backward()
        assert_close(x.grad, own(whole.grad, [5, 0, 2], 0))

    run_ranks(3, work)


def test_pieces_that_do_not_fit_are_an_error_on_every_rank():
    def work():
        rank = dist.get_rank()
        with pytest.raises(ValueError, match=r"shape \(\*, 4000\)"):
            sharded.sum(torch.ones(2, 3 + 3997 * rank), 0)
        with pytest.raises(ValueError, match="float64"):
            sharded.var(torch.ones(2, dtype=[torch.float32, torch.float64][rank]))
        with pytest.raises(RuntimeError, match="floating point"):
            sharded.mean(torch.arange(3))
        with pytest.raises(IndexError, match="shard_dim=2 is out of range"):
            sharded.sum(torch.ones(2, 2), shard_dim=2)
        return sharded.sum(torch.ones(2)).item()

    assert run_ranks(2, work) == [4, 4]


def test_only_the_members_of_a_group_take_part():
    def work():
        group, rank = dist.new_group([1, 2]), dist.get_rank()
        return rank and sharded.mean(torch.full((rank,), 3.0 * rank), group=group).item()

    assert run_ranks(3, work, fresh=True) == [0, 5, 5]


def test_a_dtensor_gives_a_dtensor_on_any_mesh():
    def work():
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

        line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
        for seed in range(60):
            rng = random.Random(seed)
            torch.manual_seed(seed)
            mesh = rng.choice([line, square])
            placements = [rng.choice([Replicate(), Shard(0), Shard(1), Shard(2)]) for _ in range(mesh.ndim)]
            whole = torch.randn(5, 3, 6, dtype=torch.float64, requires_grad=True)
            x = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None).requires_grad_()
            name, dim, options = random_call(rng, 3)
            result, oracle = getattr(sharded, name)(x, dim, **options), getattr(torch, name)(whole, dim=dim, **options)
            assert_close(result.full_tensor(), oracle)
            if name != "all":
                weights = torch.randn_like(oracle)
                (result.full_tensor() * weights).sum().backward()
                (oracle * weights).sum().backward()
                assert_close(x.grad.full_tensor(), whole.grad)

        whole = torch.randn(9, 2, requires_grad=True)
        piece = own(whole, [6, 0, 1, 2], 0).detach().requires_grad_()
        ragged = DTensor.from_local(piece, line, [Shard(0)], shape=whole.shape, stride=whole.stride())
        assert_close(sharded.mean(ragged).to_local(), whole.mean())
        sharded.var(ragged).backward()
        whole.var().backward()
        assert_close(piece.grad, own(whole.grad, [6, 0, 1, 2], 0))
        assert_close(sharded.var(DTensor.from_local(whole, line, [Partial()])).to_local(), (4 * whole).var())

    run_ranks(4, work, fresh=True, timeout=200)
