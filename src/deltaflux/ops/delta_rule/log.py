"""The updates that a `DecodeCache` has not yet written to its states, and their upkeep in PyTorch operations.

An entry stands for S <- 2^decay S + key update^T. Each slot has a ring of them: from `start`, first the `pending` ones,
which are part of the sequence's state, and then the `drafted` ones, which `commit` accepts or drops. A kernel never
writes an entry that was pending when it began, so its programs need not wait for each other.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.generic import decay_parts
from deltaflux.ops.drafts.generic import find_routes
from deltaflux.ops.drafts.problem import BAD_COUNTS
from deltaflux.runtime.pools import Routes, Slots, read_states, write_states
from deltaflux.runtime.sequences import require

PERIOD = 8
"""A step on a GPU writes the state once this many entries are pending. Measured on an H100."""
MARK_ROWS = 8
"""The value rows that share a copy of the mark. Each program reads and writes its own copies."""

SCHEMA = "Tensor(k!)? keys, Tensor(u!)? updates, Tensor(d!)? decays, Tensor(m!)? marks, Tensor(p!)? paths"


class Log(NamedTuple):
    """All are dense. The ring has C = PERIOD - 1 + 2 D entries."""

    keys: Tensor  # [slots, C, H, K], as they came.
    updates: Tensor  # [slots, C, HV, V], with the key's normalisation.
    decays: Tensor  # [slots, C, HV]
    marks: Tensor  # [slots, HV, V / MARK_ROWS] int32, with a byte each for start, pending and drafted.
    paths: Tensor  # [slots, D] int64: for each draft, a bit for itself and for each that it builds on.

    @property
    def capacity(self) -> int:
        return self.keys.shape[1]

    @property
    def width(self) -> int:
        return self.paths.shape[1]


class Upkeep(NamedTuple):
    """A call that commits or flushes."""

    state: Tensor
    keys: Tensor
    updates: Tensor
    decays: Tensor
    marks: Tensor
    paths: Tensor
    state_indices: Tensor | None
    accepted: Tensor | None
    state_v_first: bool
    padding: int
    backend: str | None

    @property
    def log(self) -> Log:
        return Log(*self[1:6])

    @property
    def slots(self) -> Slots | None:
        return None if self.state_indices is None else Slots(self.state_indices, padding=self.padding)

    @property
    def sequences(self) -> int:
        return len(self.state if self.state_indices is None else self.state_indices)

    def routes(self) -> Routes:
        return find_routes(self.slots, self.state)


def pack(start: Any, pending: Any, drafted: Any) -> Any:
    return start | pending << 8 | drafted << 16


def unpack(mark: Any) -> tuple[Any, Any, Any]:
    return mark & 255, mark >> 8 & 255, mark >> 16


def read_marks(log: Log, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return unpack(read_states(log.marks[:, 0, 0], slots).long())


def write_marks(log: Log, slots: Tensor, marks: Tensor) -> None:
    write_states(log.marks, slots, marks[:, None, None].expand(-1, *log.marks.shape[1:]))


def each_alone(function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """Apply a function to copies of one sequence at a time, as PyTorch rounds by the shape and layout of a batch."""
    rows = zip(*(x.split(1) for x in tensors), strict=True)
    results = [function(*(x.clone(memory_format=torch.contiguous_format) for x in row)) for row in rows]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def update(state: Tensor, k: Tensor, u: Tensor, g: Tensor) -> Tensor:
    """exp(g) S + k u^T, for [N, HV, K, V], [N, HV, K], [N, HV, V] and [N, HV]."""
    keep, change = decay_parts(g[..., None, None])
    return (state * change).addcmul_(k[..., None], u[..., None, :]).addcmul_(state, keep)


def flush(log: Log, pool: Tensor, slots: Tensor) -> None:
    """Apply the pending entries of these slots, of which -1 is none, to states [slots, HV, K, V]."""
    start, pending, drafted = read_marks(log, slots)
    most = max(pending.tolist(), default=0) if pool.is_cpu else PERIOD - 1 + log.width
    if most == 0 or len(pool) == 0:
        return
    state, group = read_states(pool, slots).to(log.updates.dtype), pool.shape[1] // log.keys.shape[2]
    for j in range(most):
        k, u, g = (x[slots.clamp(min=0), (start + j) % log.capacity].to(state.dtype) for x in log[:3])
        entry = (k.repeat_interleave(group, dim=1), u, g * math.log(2))
        new = each_alone(lambda *x: [update(*x)], state, *entry)[0] if pool.is_cpu else update(state, *entry)
        state = torch.where(j < pending[:, None, None, None], new, state)
    write_states(pool, torch.where(pending > 0, slots, -1), state)
    write_marks(log, slots, pack((start + pending) % log.capacity, 0, drafted))


def check_accepted(log: Log, slots: Tensor, accepted: Tensor) -> None:
    valid = (accepted >= 0) & (accepted <= read_marks(log, slots)[2])
    require((valid | (slots < 0)).all(), BAD_COUNTS, "", accepted)


def commit(log: Log, slots: Tensor, accepted: Tensor) -> None:
    """Move the drafts on the accepted path to the front, where they become pending."""
    if len(log.marks) == 0:
        return
    (start, pending, _), step = read_marks(log, slots), torch.arange(log.width, device=slots.device)
    path = read_states(log.paths, slots).gather(1, (accepted.long() - 1).clamp(0, log.width - 1)[:, None])
    kept = path >> step & (accepted > 0)[:, None]
    first, ring = (start + pending)[:, None], torch.arange(log.capacity, device=slots.device)
    source = (first + kept.argsort(dim=1, descending=True, stable=True)) % log.capacity
    order = ring.expand(len(slots), -1).scatter(1, (first + step) % log.capacity, source)
    for x in log[:3]:
        write_states(x, slots, x[slots.clamp(min=0)[:, None], order])
    write_marks(log, slots, pack(start, pending + kept.sum(1), 0))
