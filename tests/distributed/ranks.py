"""Four real processes on gloo and loopback, started once. Groups of 2 and 3 are the last ranks of the 4.

With a GPU, they share it.
"""

import multiprocessing
import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from datetime import timedelta
from functools import wraps
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from deltaflux.nn import GatedDeltaNet
from workers import _compile_once

WORLD = 4
_workers = []
groups = {}
_fixtures = []


def _join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    _fixtures.append(_compile_once.__wrapped__(SimpleNamespace(getbasetemp=lambda: Path(store))))
    next(_fixtures[0])  # The ranks take turns at a kernel, as pytest's workers do.
    warnings.filterwarnings("error", module="deltaflux")
    timeout = timedelta(seconds=180)  # A hang fails, and a rank has time to compile.
    dist.init_process_group("gloo", store=dist.FileStore(store), rank=rank, world_size=WORLD, timeout=timeout)
    groups.update({size: dist.new_group(range(WORLD - size, WORLD), timeout) for size in (1, 2, 3, 4)})
    groups["alone"] = dist.new_subgroups(1)[0]


def _start():
    # Imports are most of the cost, so the ranks are forks of one process that has made them and has not used the GPU.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["pytest", "numba", "triton", "torch._dynamo", "torch.distributed.fsdp", "deltaflux"]
    )
    for tokens in (1, 40):  # Take the CPU's kernels from this worker, which shares their compiling with the others.
        GatedDeltaNet(16, 1, 16, 1)(torch.ones(1, tokens, 16)).sum().backward()
    store = str(Path(tempfile.mkdtemp()) / "store")
    _workers.extend(ProcessPoolExecutor(1, context) for _ in range(WORLD))
    _finish([worker.submit(_join, rank, store) for rank, worker in enumerate(_workers)])


def _finish(futures):
    wait(futures)
    if errors := [error for future in futures if (error := future.exception())]:
        while _workers:  # Their collectives may be out of step.
            _workers.pop().shutdown(wait=False)
        raise next((error for error in errors if "gloo" not in str(error)), errors[0])


def _run(module, name, size, arguments):
    try:
        getattr(import_module(module), name).__wrapped__(groups[size], **arguments)
    except (Exception, pytest.fail.Exception) as failure:  # Not every one can be pickled.
        raise AssertionError(repr(failure)) from failure


def on_ranks(test):
    """Run `test(group, ...)` on every rank of a group. For pytest, the parameter `group` is the number of ranks."""

    @pytest.mark.xdist_group("distributed")
    @wraps(test)
    def run(group, **arguments):
        if not _workers:
            _start()
        _finish([worker.submit(_run, test.__module__, test.__name__, group, arguments) for worker in _workers[-group:]])

    return run


def with_ranks(*sizes):
    return lambda test: pytest.mark.parametrize("group", sizes)(on_ranks(test))


def own_tokens(group, lengths):
    return slice(*[0, *accumulate(lengths)][group.rank() :][:2])


def summed(x, group):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, group, *tensors):
        ctx.group = group
        return tuple(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx, *gradients):
        return None, *(summed(x.double(), ctx.group).to(x.dtype) for x in gradients)


def as_one_process(function, group, lengths, sharded):
    """A sharded function as one of whole inputs, with whole results and gradients.

    Only the first rank's loss takes the final state, so the others' backward passes get no gradient for it.
    """

    def call(**inputs):
        names, own = [name for name, x in inputs.items() if getattr(x, "requires_grad", 0)], own_tokens(group, lengths)
        inputs |= zip(names, _Replicated.apply(group, *[inputs[name] for name in names]), strict=True)
        y, final = function(**inputs | {name: inputs[name][:, own] for name in sharded}, group=group)
        assert y.is_contiguous()
        y = torch.cat(
            [y.new_zeros(len(y), n, *y.shape[2:]) if r != group.rank() else y for r, n in enumerate(lengths)], 1
        )
        if final is not None and group.rank() > 0:
            final = final.detach().requires_grad_(final.requires_grad)
        return y + (summed(y.detach(), group) - y.detach()), final

    return call
