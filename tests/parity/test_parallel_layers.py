"""The parallel layers against an unsplit `nn.Linear`, on real processes over Gloo."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed, nn

from cluster.training.parallel import ColumnParallelLinear, RowParallelLinear

RANKS = 3
IN, OUT = 12, 18
LEADING_AXES = [(), (5,), (2, 5), (2, 1, 3)]
GROUPS = ["own", "default"]
CASES = list(itertools.product(["column", "row"], [False, True], [False, True], LEADING_AXES))


def mine(tensor, axis, rank):
    return tensor.chunk(RANKS, axis)[rank]


def whole(tensor, *_):
    return tensor


def one_layer(group, rank, kind, replicated, bias, leading):
    """Pairs of what this rank got and what it should have got."""
    torch.manual_seed(0)
    linear = nn.Linear(IN, OUT, bias, dtype=torch.float64)
    x = torch.randn(*leading, IN, dtype=torch.float64, requires_grad=True)
    upstream = torch.randn(*leading, OUT, dtype=torch.float64)
    (y := linear(x)).backward(upstream)

    if kind == "column":
        axis, of_x, of_y, of_bias = 0, whole, whole if replicated else mine, mine
        build = partial(ColumnParallelLinear.from_shard, gather_output=replicated)
    else:
        axis, of_x, of_y, of_bias = 1, whole if replicated else mine, whole, whole
        build = partial(RowParallelLinear.from_shard, input_is_parallel=not replicated)
    own_bias = of_bias(linear.bias.detach(), 0, rank) if bias else None
    layer = build(mine(linear.weight.detach(), axis, rank), own_bias, group=group)
    own_x = of_x(x.detach(), -1, rank).clone().requires_grad_()
    (own_y := layer(own_x)).backward(of_y(upstream, -1, rank))
    with torch.inference_mode():
        served = layer(own_x.clone())
    pairs = {
        "output": (own_y, of_y(y, -1, rank)),
        "output without autograd": (served, of_y(y, -1, rank)),
        "input gradient": (own_x.grad, of_x(x.grad, -1, rank)),
        "weight gradient": (layer.weight.grad, mine(linear.weight.grad, axis, rank)),
    }
    if bias:
        pairs["bias gradient"] = layer.bias.grad, of_bias(linear.bias.grad, 0, rank)
    return pairs


def wrapped_block(group, rank):
    """A column layer that feeds a row layer, each around a module that is not a Linear."""
    torch.manual_seed(0)
    up, down = nn.Linear(IN, OUT), nn.Linear(OUT, IN)
    x = torch.randn(4, IN, requires_grad=True)
    y = down(up(x).tanh())
    local_up, local_down = nn.Linear(IN, OUT // RANKS), nn.Linear(OUT // RANKS, IN, bias=False)
    local_up.load_state_dict({name: mine(t, 0, rank) for name, t in up.state_dict().items()})
    local_down.load_state_dict({"weight": mine(down.weight, 1, rank)})
    column = ColumnParallelLinear(nn.Sequential(local_up), group=group)
    row = RowParallelLinear(nn.Sequential(local_down), down.bias, group=group)
    own_y = row(column(x).tanh())
    gradients = [torch.autograd.grad(output.square().sum(), x)[0] for output in (own_y, y)]
    return {"output": (own_y, y), "input gradient": gradients}


def uneven_input(group):
    layer = RowParallelLinear.from_shard(torch.ones(2, 4), group=group, input_is_parallel=False)
    with pytest.raises(ValueError) as caught:
        layer(torch.ones(13))
    return str(caught.value)


def run_rank(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=120)
    own, default = (distributed.FileStore(f"{folder}/{name}", RANKS) for name in GROUPS)
    group = distributed.ProcessGroupGloo(own, rank, RANKS, timeout)
    results = {("own", *case): one_layer(group, rank, *case) for case in CASES}
    results["block"] = wrapped_block(group, rank)
    distributed.init_process_group(
        "gloo", store=default, rank=rank, world_size=RANKS, timeout=timeout
    )
    results |= {("default", *case): one_layer(None, rank, *case) for case in CASES}
    distributed.barrier()
    distributed.destroy_process_group()
    arrays = {
        case: {name: [t.detach().numpy() for t in pair] for name, pair in pairs.items()}
        for case, pairs in results.items()
    }
    return arrays | {"uneven": uneven_input(group)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # One import of torch serves every rank.
    with ProcessPoolExecutor(RANKS, context) as pool:
        return list(pool.map(partial(run_rank, tmp_path_factory.mktemp("store")), range(RANKS)))


def assert_agree(ranks, case):
    for rank, results in enumerate(ranks):
        for name, (got, right) in results[case].items():
            torch.testing.assert_close(got, right, msg=f"{name} differs on rank {rank}")


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_outputs_and_gradients_equal_an_unsplit_layer(ranks, group, case):
    assert_agree(ranks, (group, *case))


def test_a_column_layer_feeds_a_row_layer_around_any_local_module(ranks):
    assert_agree(ranks, "block")


def test_an_input_that_does_not_divide_is_refused(ranks):
    assert {results["uneven"] for results in ranks} == {"13 features do not divide among 3 ranks"}


@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear])
def test_without_any_group_there_is_one_rank(kind):
    linear, x = nn.Linear(IN, OUT), torch.randn(3, IN)
    layer = kind.from_shard(linear.weight, linear.bias)
    torch.testing.assert_close(layer(x), linear(x))
    assert set(layer.parameters()) == set(linear.parameters())


@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear])
def test_a_shard_of_the_wrong_shape_is_refused(kind):
    with pytest.raises(ValueError, match=r"two axes, not shape \[4\]"):
        kind.from_shard(torch.ones(4))
    with pytest.raises(ValueError, match=r"bias of shape \[4\], not \[8\]"):
        kind.from_shard(torch.ones(4, 2), torch.ones(8))
