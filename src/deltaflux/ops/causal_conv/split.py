"""The convolution of one projection that holds q, k and v, with each as a result of its own.

Autograd would join their three gradients into one tensor, which takes as long as the convolution. Here the backward
kernel reads them where they are.
"""

import importlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.causal_conv import backends
from deltaflux.ops.causal_conv.problem import Problem, check
from deltaflux.runtime import replay
from deltaflux.runtime.devices import describe_gpu
from deltaflux.runtime.operation import Fields, Operation, Results, register


class Split(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None
    activation: str | None
    keys: int  # The channels of q, and of k. The others are v's.
    backend: str | None

    @property
    def whole(self) -> Problem:
        return Problem(self.x, self.weight, self.bias, None, self.cu_seqlens, self.activation, False, self.backend)

    def cut(self, x: Tensor, axis: int = 2) -> Sequence[Tensor]:
        return x.split_with_sizes((self.keys, self.keys, self.x.shape[2] - 2 * self.keys), axis)

    def new_outputs(self) -> tuple[Tensor, ...]:
        return tuple([x.new_empty(x.shape) for x in self.cut(self.x)])


def _check(split: Split) -> Split:
    check(split.whole)
    return split


def _convolve(problem: Problem) -> Tensor:
    return backends.run(problem[:5], problem[5:])[0]


def _run_apart(tensors: Fields, options: Fields) -> list[Tensor]:
    """An operator's results must not share memory."""
    split = Split(*tensors, *options)
    biases = [None] * 3 if split.bias is None else split.cut(split.bias, 0)
    parts = zip(split.cut(split.x), split.cut(split.weight, 0), biases, strict=True)
    return [_convolve(split.whole._replace(x=x, weight=weight, bias=bias)) for x, weight, bias in parts]


def _run_backward(split: Split, saved: Sequence[Tensor], upstream: Results) -> list[Tensor]:
    inputs, key = (*split[:4], *upstream), ("causal_conv1d_split_backward", split[4:])
    if not (gradients := replay.replay(inputs, key)):
        problem = split.whole
        parts = [torch.zeros_like(x) if dy is None else dy for x, dy in zip(split.cut(split.x), upstream, strict=True)]
        on_gpu = split.x.is_cuda or split.backend == "triton"
        kernels = importlib.import_module(f"{__package__}.portable.backward") if on_gpu else None
        if kernels is None or not kernels.reads_parts(split.keys):
            return backends.run_backward(problem, saved, (torch.cat(parts, 2), None))
        gradients, (dy, *others) = problem.new_gradients(), [x.contiguous() for x in parts]
        launches = kernels.plan(problem, dy, None, gradients, describe_gpu(dy.device), others)
        replay.run_and_record(launches, inputs, key, gradients)
    return [x for x in gradients if x is not None]


_call = register(
    Operation(
        name="causal_conv1d_split",
        schema="Tensor x, Tensor weight, Tensor? bias, Tensor? cu_seqlens, str? activation, SymInt keys, str? backend",
        results=3,
        problem=Split,
        check=_check,
        uses_kernel=lambda split: backends.uses_kernel(split.whole),
        run=_run_apart,
        run_torch=lambda split: [y.contiguous() for y in split.cut(backends.run_torch(split.whole)[0])],
        run_backward=_run_backward,
        run_saving=lambda split: (split.cut(_convolve(split.whole)), ()),  # An eager call can return views.
    )
)


def causal_conv1d_split(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    keys: int,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> Sequence[Tensor]:
    """The result of `causal_conv1d` in three parts, of which the first two have `keys` channels."""
    return _call((x, weight, bias, cu_seqlens), (activation, keys, backend))  # type: ignore[no-any-return]
