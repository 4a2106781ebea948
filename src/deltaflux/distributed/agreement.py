"""Before any state moves, the ranks compare their calls, since a collective of unequal calls hangs or corrupts.

Each rank makes one exchange for each call, of a `Report` or of the error that its own checks raised.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from deltaflux.distributed.shard import Shard, all_gather
from deltaflux.runtime.checks import INDICES, check_tensor
from deltaflux.runtime.sequences import check_offsets

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Function = TypeVar("Function", bound=Callable[..., Any])
Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | Shard | None"


class Report(NamedTuple):
    tokens: int
    traits: dict[str, str]  # These and the offsets must be the same on every rank.
    offsets: list[int] | None


def uncompiled(function: Function) -> Function:
    """What a rank runs depends on the others' messages, so it is in no graph."""
    disabled = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:  # Calling `disabled` loads the compiler, which takes seconds.
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call  # type: ignore[return-value]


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


def _exchange(group: Any, call: Any, tokens: int = 0, mark: int = 0) -> tuple[list[Any], list[int], list[int]]:
    """Every rank's call, tokens and mark. The calls travel as digests, and in full only if those differ."""
    digest = int.from_bytes(hashlib.blake2b(repr(call).encode(), digest_size=7).digest(), "little")
    device = "cpu" if "cpu" in dist.get_backend_config(group) else torch.accelerator.current_accelerator()
    calls = [call] * dist.get_world_size(group)
    digests, counts, marks = all_gather(torch.tensor([digest, tokens, mark], device=device), group).T.tolist()
    if len({*digests}) > 1:
        dist.all_gather_object(calls, call, group)
    return calls, counts, marks


@contextmanager
def shared_errors(group: Group) -> Iterator[None]:
    """Around a rank's own checks: if they fail, the other ranks learn of it in `compare`, and raise too."""
    group = _process_group(group)
    try:
        yield
    except Exception as error:
        _exchange(group, f"{type(error).__name__}: {error}")
        raise


def compare(group: Any, report: Report, mark: int = 0) -> tuple[list[int], list[int]]:
    """The offsets of the ranks among the tokens, and each one's mark. Every rank comes to the same verdict."""
    calls, tokens, marks = _exchange(group, (report.traits, report.offsets), report.tokens, mark)
    for rank, call in enumerate(calls):
        if isinstance(call, str):
            raise ValueError(f"the call failed on rank {rank} of the group with {call}")
    traits, offsets = calls[0]
    for rank, (their_traits, their_offsets) in enumerate(calls):
        if their_traits != traits:
            name = next(name for name in traits | their_traits if traits.get(name) != their_traits.get(name))
            values = f"{traits.get(name)} on rank 0 and {their_traits.get(name)} on rank {rank}"
            raise ValueError(f"the ranks must agree on {name}, got {values}")
        if their_offsets != offsets:
            first, other = (x and torch.tensor(x, device="cpu") for x in (offsets, their_offsets))
            values = f"{first} on rank 0 and {other} on rank {rank}"
            raise ValueError(f"cu_seqlens counts the tokens of all ranks and must be the same on each, got {values}")
    return [0, *accumulate(tokens)], marks


def agree(group: Group, report: Report, device: torch.device) -> Shard:
    group = _process_group(group)
    bounds, _ = compare(group, report)
    if report.offsets is not None:
        check_offsets(torch.tensor(report.offsets, device="cpu"), bounds[-1], single=False)
    return Shard(group, dist.get_rank(group), bounds, report.offsets, device)
