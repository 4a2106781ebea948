"""FLA's `cp_context`, which gives each rank the offsets of its own tokens, and says which sequences go on."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deltaflux.distributed import delta_rule
from deltaflux.distributed.agreement import agree, describe, shared_errors, uncompiled
from deltaflux.distributed.api import checked
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.ops.delta_rule.registration import OPERATION


def why_refused(context: Any) -> str | None:
    if (layout := getattr(context, "layout", "contiguous")) != "contiguous":
        return f"cp_context must have the layout 'contiguous', got {layout!r}"
    if getattr(context, "group", None) is None:
        return "cp_context must have a process group: build it with fla.ops.cp.build_cp_context"
    if getattr(context, "pre_num_ranks_dev", None) is not None:
        return "cp_context must not have pre_num_ranks_dev, which is for CUDA graphs: the ranks agree on the host"
    return None


def join_offsets(given: Sequence[tuple[list[int], bool, bool]], bounds: Sequence[int]) -> list[int]:
    """From each rank's offsets, and whether a sequence starts with its first token and ends with its last."""
    joined, ended = [0], True
    for rank, (offsets, starts, ends) in enumerate(given):
        tokens = bounds[rank + 1] - bounds[rank]
        if offsets[0] != 0 or offsets[-1] != tokens or offsets != sorted(offsets):
            raise ValueError(f"cp_context.cu_seqlens must rise from 0 to T = {tokens} on rank {rank}, got {offsets}")
        if starts != ended or (rank == len(given) - 1 and not ends):
            raise ValueError(f"the ranks' cp_context must come from the same cu_seqlens, but differ at rank {rank}")
        joined += [bounds[rank] + x for x in offsets[1 : None if ends else -1]]
        ended = ends
    return joined


@uncompiled
def run(context: Any, problem: Problem) -> tuple[Tensor, Tensor | None]:
    """The problem is not yet checked."""
    if reason := why_refused(context):
        raise NotImplementedError(reason)
    with shared_errors(context.group):
        if problem.initial_state is not None or problem.output_final_state:
            raise AssertionError("cp_context allows no initial or final state: deltaflux.distributed has both")
        offsets = context.cu_seqlens if context.cu_seqlens_cpu is None else context.cu_seqlens_cpu
        if offsets is None:
            raise AssertionError("cp_context must have cu_seqlens, got None")
        problem = checked(OPERATION, problem._replace(cu_seqlens=offsets))
        report = describe("FLA's chunk_gated_delta_rule", problem._asdict(), delta_rule.SHARDED, offsets)
        report = report._replace(sequences=(report.sequences, bool(context.is_first_rank), bool(context.is_last_rank)))
    return delta_rule.run(agree(context.group, report, problem.q.device, join_offsets), problem)
