"""Run an operation on DTensors that are sharded along axes on which it has no dependence, such as batch and heads.

An operation's `axes` label those of its tensors and results, as in "x=b.h weight=h. cu_seqlens=. -> b.h". Axes with
the same letter are sharded together, one marked "." must be whole, and "*" stands for any number of leading axes. The
first tensor's placements decide, and the others are redistributed to suit. A plain tensor counts as replicated.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


def _labels(axes: str, x: Tensor) -> str:
    return axes.replace("*", "ABCDEFGHIJKLMNOP"[: x.dim() - len(axes) + 1])


def _placements(split: list[str | None], labels: str, otherwise: Placement) -> list[Placement]:
    return [Shard(labels.index(axis)) if axis is not None and axis in labels else otherwise for axis in split]


def _split(name: str, first: DTensor, labels: str, packed: bool) -> list[str | None]:
    """For each dimension of the mesh, the letter of the axis that it shards."""
    split: list[str | None] = []
    for placement in first.placements:
        if placement.is_replicate() or placement.is_partial():
            split.append(None)
        elif type(placement) is Shard and labels[placement.dim] != ".":
            split.append(labels[placement.dim])
        else:
            raise ValueError(
                f"{name} can be sharded on axes {[n for n, axis in enumerate(labels) if axis != '.']}, got "
                f"{placement!r}; deltaflux.distributed takes the local tensors of a sequence that is sharded on tokens"
            )
    mesh = first.device_mesh
    rows, parts = [math.prod([mesh.size(n) for n, axis in enumerate(split) if axis == letter]) for letter in "bh"]
    if parts > 1 and (heads := first.shape[labels.index("h")]) % parts:
        raise ValueError(f"{name} is sharded on heads or channels, so needs a multiple of {parts} of them, got {heads}")
    if rows > 1 and packed:
        raise ValueError(f"{name} has one row of packed sequences, so cannot be sharded on batch, got {rows} shards")
    return split


def call_locally(operation: Any, call: Callable[[Any, Any], Any], tensors: Any, options: Any) -> tuple[Any, ...]:
    """`call` on each rank's local tensors. The checks see whole shapes, so they raise on every rank or on none."""
    problem = operation.problem(*tensors, *options)
    given = {name: x for name, x in zip(problem._fields, tensors, strict=False) if x is not None}
    inputs, outputs = [side.split() for side in (operation.axes or "->").split("->")]
    axes = dict([entry.split("=") for entry in inputs])
    if not axes:
        raise TypeError(f"{operation.name} does not take DTensors")
    problem = operation.check(problem)
    leader = problem._fields[0]
    if not isinstance(problem[0], DTensor):
        others = ", ".join([name for name, x in given.items() if isinstance(x, DTensor)])
        raise TypeError(f"{leader} must be a DTensor like {others}, got a plain tensor")
    mesh = problem[0].device_mesh
    split = _split(leader, problem[0], _labels(axes[leader], problem[0]), "cu_seqlens" in given)

    local, shapes = {}, {}
    for name in given:
        if name not in axes:
            raise TypeError(f"{name} must be None when {leader} is a DTensor")
        x = getattr(problem, name)
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        elif x.device_mesh != mesh:
            raise ValueError(f"{name} must be on the mesh of {leader}, {mesh}, got {x.device_mesh}")
        labels = _labels(axes[name], x)
        # A tensor that lacks a sharded axis is used whole by every rank, and each has a term of its gradient.
        terms = [Replicate() if axis is None else _placements([axis], labels, Partial())[0] for axis in split]
        local[name] = x.redistribute(mesh, _placements(split, labels, Replicate())).to_local(grad_placements=terms)
        shapes[name] = torch.empty(x.shape, dtype=x.dtype, device="meta")

    results = call(problem._replace(**local)[: len(tensors)], options)
    return tuple(
        [
            None
            if y is None
            else DTensor.from_local(
                y, mesh, _placements(split, _labels(labels, y), Replicate()), shape=whole.shape, stride=whole.stride()
            )
            for y, whole, labels in zip(results, problem._replace(**shapes).new_outputs(), outputs, strict=True)
        ]
    )
