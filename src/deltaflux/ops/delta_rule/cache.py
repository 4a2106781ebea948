"""A pool of states whose writes are deferred."""

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import log
from deltaflux.ops.delta_rule.log import MARK_ROWS, PERIOD, Log, Upkeep
from deltaflux.ops.drafts.api import count_sequences
from deltaflux.ops.drafts.problem import MOST_DRAFTS, check_counts, own_slots
from deltaflux.runtime import in_place
from deltaflux.runtime.checks import FLOATS, check_rank, check_tensor, check_writable
from deltaflux.runtime.dispatch import check_backend, float64_limit
from deltaflux.runtime.pools import Slots, as_slots
from deltaflux.runtime.sequences import BAD_SLOTS, check_slots, require


def _check(call: Upkeep) -> Upkeep:
    check_backend(call.backend)
    in_place.refuse_gradients("a cache", (call.state,))
    sequences = count_sequences(call.slots, call.state)
    if call.accepted is not None:
        check_counts("accepted", call.accepted, sequences, call.state.device)
    return call


def _check_values(call: Upkeep) -> None:
    if call.accepted is not None:
        if call.slots is not None:
            check_slots(call.slots, len(call.state))
        log.check_accepted(call.log, call.routes().target, call.accepted)
    elif call.state_indices is not None:  # A flush may name a slot twice.
        require((call.state_indices < len(call.state)).all(), BAD_SLOTS, f", {len(call.state)}", call.state_indices)


def _limit(call: Upkeep, backend: str) -> str | None:
    keys = call.keys.shape[3]
    return f"it takes K up to 256, got {keys}" if backend == "triton" and keys > 256 else float64_limit(call.keys.dtype)


def _run_torch(call: Upkeep) -> None:
    if call.accepted is None:
        log.flush(call.log, call.state.mT if call.state_v_first else call.state, call.routes().target)
    else:
        log.commit(call.log, call.routes().target, call.accepted)


def _operation(name: str, state: str) -> in_place.InPlace:
    return in_place.InPlace(
        name=f"{name}_decode_cache",
        schema=f"{state} state, {log.SCHEMA}, Tensor? state_indices, Tensor? accepted, bool state_v_first, "
        "SymInt padding, str? backend",
        problem=Upkeep,
        check=_check,
        check_values=_check_values,
        limit=_limit,
        is_empty=lambda call: call.sequences == 0 or call.state.numel() == 0,
        run_torch=_run_torch,
        planners={"triton": f"{__package__}.portable.log:plan_{name}", "cpu": f"{__package__}.cpu.log:plan_{name}"},
    )


_commit = in_place.register(_operation("commit", "Tensor"))
_flush = in_place.register(_operation("flush", "Tensor(a!)"))


class DecodeCache:
    """A pool of states for `decode_gated_delta_rule`, with a short log of updates for each slot.

    A step on a GPU adds its update to the log and writes the state only every few steps, which nearly halves the
    memory traffic. Drafts go to the log alone, so dropping them is free. From now on the pool may lag behind: read or
    write it only through `flush`.

    Args:
        state: [slots, HV, K, V], or [slots, HV, V, K] with `state_v_first`. It is never copied.
        key_heads, dtype: H and the dtype of k.
        drafts: the most tokens that a sequence has in one call, up to 64.
    """

    def __init__(
        self, state: Tensor, key_heads: int, dtype: torch.dtype, *, drafts: int = 1, state_v_first: bool = False
    ) -> None:
        check_rank("state", check_tensor("state", state, FLOATS), "[slots, HV, K, V]", 4)
        check_writable("state", state)
        slots, heads, keys, values = (state.mT if state_v_first else state).shape
        if not isinstance(key_heads, int) or key_heads < 1 or heads % key_heads:
            raise ValueError(f"key_heads must divide the state's {heads} heads, got {key_heads!r}")
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}, got {dtype!r}")
        if not isinstance(drafts, int) or not 0 < drafts <= MOST_DRAFTS:
            raise ValueError(f"drafts must be an integer from 1 to {MOST_DRAFTS}, got {drafts!r}")
        entries, wide = PERIOD - 1 + 2 * drafts, torch.promote_types(dtype, torch.float32)
        self.state_v_first = bool(state_v_first)
        self._tensors: tuple[Tensor, ...] = (
            state,
            *Log(
                state.new_zeros(slots, entries, key_heads, keys, dtype=dtype),
                state.new_zeros(slots, entries, heads, values, dtype=wide),
                state.new_zeros(slots, entries, heads, dtype=wide),
                state.new_zeros(slots, heads, -(-values // MARK_ROWS), dtype=torch.int32),
                state.new_zeros(slots, drafts, dtype=torch.int64),
            ),
        )

    def commit(
        self, accepted: Tensor, state_indices: Tensor | Slots | None = None, *, backend: str | None = None
    ) -> None:
        """Make some of the last call's drafts part of each sequence, and drop the others.

        `accepted` is [N] int32 or int64: one more than the number of the last accepted token, which in a chain is
        their count. 0 accepts none.
        """
        if accepted is None:
            raise TypeError("accepted must be a tensor, got NoneType")
        read, _, _, padding = own_slots(state_indices)
        _commit((*self._tensors, read, accepted), (self.state_v_first, padding, backend))

    def flush(self, state_indices: Tensor | Slots | None = None, *, backend: str | None = None) -> Tensor:
        """Bring these slots up to date, or with None all of them, and return the pool.

        Until their next step they can be read and overwritten freely. Drafts stay uncommitted.
        """
        read, write, _, padding = as_slots(state_indices)
        for indices in (read,) if write is None else (read, write):
            _flush((*self._tensors, indices, None), (self.state_v_first, padding, backend))
        return self._tensors[0]
