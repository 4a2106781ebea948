"""Before any state moves, the ranks compare their calls, since a collective of unequal calls hangs or corrupts.

Each rank sends one message for each call: a `Report`, or the text of the error that its own checks raised.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from deltaflux.distributed.shard import Shard
from deltaflux.runtime.checks import INDICES, check_tensor
from deltaflux.runtime.sequences import check_offsets

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Function = TypeVar("Function", bound=Callable[..., Any])
Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | Shard | None"
# From what each rank says of the sequences, and the offsets of the ranks, to the offsets of the sequences.
Join = Callable[[Sequence[Any], Sequence[int]], Sequence[int] | None]


class Report(NamedTuple):
    tokens: int
    traits: dict[str, str]  # What must be the same on every rank.
    sequences: Any


def uncompiled(function: Function) -> Function:
    """What a rank runs depends on the others' messages, so it is in no graph. Only a call loads the compiler."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def describe(function: str, arguments: Mapping[str, Any], sharded: Sequence[str], cu_seqlens: Tensor | None) -> Report:
    """Of a checked call. The arguments named in `sharded` are [B, T, ...]."""

    def trait(name: str, x: Any) -> str:
        if not isinstance(x, Tensor):
            return str(x)
        shape = ["T" if axis == 1 and name in sharded else str(size) for axis, size in enumerate(x.shape)]
        gradients = " with gradients" if x.requires_grad and torch.is_grad_enabled() else ""
        return f"[{', '.join(shape)}] of {x.dtype} on {x.device.type}{gradients}"

    traits = {"the function": function} | {
        name: trait(name, x) for name, x in arguments.items() if name != "cu_seqlens"
    }
    return Report(arguments[sharded[0]].shape[1], traits, None if cu_seqlens is None else cu_seqlens.tolist())


def offsets_like(cu_seqlens: Tensor | None, x: Tensor) -> Tensor | None:
    """A stand-in for the checks of shapes. The offsets themselves are read on the host, so may be on any device."""
    if cu_seqlens is None:
        return None
    return torch.empty_like(check_tensor("cu_seqlens", cu_seqlens, INDICES), device=getattr(x, "device", None))


def _process_group(group: Any) -> Any:
    if hasattr(group, "get_group"):
        if group.ndim != 1:
            raise ValueError(f"group must be one dimension of a mesh, such as mesh['cp'], got {group.ndim} dimensions")
        return group.get_group()
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that has this rank, or a DeviceMesh, got {group!r}")
    return group


def _exchange(group: Any, message: object) -> list[Any]:
    messages: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(messages, message, group)
    return messages


@contextmanager
def shared_errors(group: Group) -> Iterator[None]:
    """Around a rank's own checks: if they fail, the other ranks learn of it in `agree`, and raise too."""
    group = _process_group(group)
    try:
        yield
    except Exception as error:
        _exchange(group, f"{type(error).__name__}: {error}")
        raise


def _same_offsets(given: Sequence[list[int] | None], bounds: Sequence[int]) -> list[int] | None:
    for rank, offsets in enumerate(given):
        if offsets != given[0]:
            first, other = (x if x is None else torch.tensor(x, device="cpu") for x in (given[0], offsets))
            raise ValueError(
                "cu_seqlens counts the tokens of all ranks and must be the same on each, "
                f"got {first} on rank 0 and {other} on rank {rank}"
            )
    if given[0] is not None:
        check_offsets(torch.tensor(given[0], device="cpu"), bounds[-1], single=False)
    return given[0]


def agree(group: Group, report: Report, device: torch.device, join: Join = _same_offsets) -> Shard:
    """Every rank comes to the same verdict, because each has all the messages."""
    group = _process_group(group)
    messages = _exchange(group, tuple(report))
    for rank, message in enumerate(messages):
        if isinstance(message, str):
            raise ValueError(f"the call failed on rank {rank} of the group with {message}")
    tokens, traits, sequences = zip(*messages, strict=True)
    for rank, theirs in enumerate(traits):
        for name in traits[0] | theirs:
            if (first := traits[0].get(name)) != (other := theirs.get(name)):
                raise ValueError(f"the ranks must agree on {name}, got {first} on rank 0 and {other} on rank {rank}")
    bounds = [0, *accumulate(tokens)]
    return Shard(group, dist.get_rank(group), bounds, join(sequences, bounds), device)
