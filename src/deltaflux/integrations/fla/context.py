"""FLA's `cp_context`, which gives each rank the offsets of its own tokens, and says which sequences go on."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deltaflux.distributed import delta_rule
from deltaflux.distributed.agreement import compare, describe, shared_errors, uncompiled
from deltaflux.distributed.api import checked
from deltaflux.distributed.pieces import SHARDED
from deltaflux.distributed.shard import Shard
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.ops.delta_rule.registration import OPERATION

_STARTS, _ENDS, _SEVERAL = 1, 2, 4  # A rank's first token starts a sequence; its last ends one; it has several.


def why_refused(context: Any) -> str | None:
    if (layout := getattr(context, "layout", "contiguous")) != "contiguous":
        return f"cp_context must have the layout 'contiguous', got {layout!r}"
    if getattr(context, "group", None) is None:
        return "cp_context must have a process group: build it with fla.ops.cp.build_cp_context"
    if getattr(context, "pre_num_ranks_dev", None) is not None:
        return "cp_context must not have pre_num_ranks_dev, which is for CUDA graphs: the ranks agree on the host"
    return None


def mark_of(context: Any, offsets: Sequence[int]) -> int:
    """All that the other ranks need to know of this one's sequences."""
    return _STARTS * bool(context.is_first_rank) + _ENDS * bool(context.is_last_rank) + _SEVERAL * (len(offsets) > 2)


def join_offsets(rank: int, offsets: Sequence[int], bounds: Sequence[int], marks: Sequence[int]) -> list[int]:
    """Offsets among all tokens. There are no states to number, so one stands in for those inside another rank."""
    joined, ended = [0], True
    for other, mark in enumerate(marks):
        if bool(mark & _STARTS) != ended or (other == len(marks) - 1 and not mark & _ENDS):
            raise ValueError(f"the ranks' cp_context must come from the same cu_seqlens, but differ at rank {other}")
        inner, ended = offsets[1:-1] if other == rank else [1] * bool(mark & _SEVERAL), bool(mark & _ENDS)
        joined += [bounds[other] + x for x in inner] + [bounds[other + 1]] * ended
    return joined


@uncompiled
def run(context: Any, problem: Problem) -> tuple[Tensor, Tensor | None]:
    """The problem is not yet checked."""
    if reason := why_refused(context):
        raise NotImplementedError(reason)
    with shared_errors(group := context.group):
        if problem.initial_state is not None or problem.output_final_state:
            raise AssertionError("cp_context allows no initial or final state: deltaflux.distributed has both")
        cu_seqlens = context.cu_seqlens if context.cu_seqlens_cpu is None else context.cu_seqlens_cpu
        if cu_seqlens is None:
            raise AssertionError("cp_context must have cu_seqlens, got None")
        problem = checked(OPERATION, problem._replace(cu_seqlens=cu_seqlens))
        report = describe("FLA's chunk_gated_delta_rule", problem._asdict(), SHARDED, None)
        offsets = cu_seqlens.tolist()
        if offsets[0] != 0 or offsets[-1] != report.tokens or offsets != sorted({*offsets}):
            raise ValueError(f"cp_context.cu_seqlens must rise from 0 to T = {report.tokens}, got {cu_seqlens}")
    rank, (bounds, marks) = group.rank(), compare(group, report, mark_of(context, offsets))
    shard = Shard(group, rank, bounds, join_offsets(rank, offsets, bounds, marks), problem.q.device)
    return delta_rule.run(shard, problem)
