"""Drafts for CPU kernels, which follow a list of visits to tokens that is made here."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.drafts import generic
from deltaflux.ops.drafts.api import Commit
from deltaflux.ops.drafts.problem import Bounds, Drafts
from deltaflux.runtime.cpu.kernel import Launch
from deltaflux.runtime.cpu.sequences import Sequences, list_sequences
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.pools import Routes


class Visits(NamedTuple):
    """Words 3 n to 3 n + 2 of the table are for sequence n: the slot that it starts from or -1, and the first word and
    the end of its visits. A visit is a token counted within the sequence, whether to go back to the starting state
    first, and the slot for the state after it or -1."""

    table: Any
    paths: dict[int, list[int]]  # By the sequence's own slot: for each token, the bits of those that it builds on.

    @property
    def address(self) -> int:
        return int(self.table.buffer_info()[0])


def list_rows(sequences: Sequences) -> list[tuple[int, ...]]:
    """The number, length, slot to read and slot to write of each sequence that is not padding."""
    table = sequences.table
    rows = (table[first : first + 6] for first in range(0, len(table), 6))
    return [(n, end - start, source, target) for _, start, end, source, target, n in rows if n >= 0]


def _is_right(rows: list[tuple[int, ...]], tables: Sequence[Any], bounds: Bounds, shared: bool) -> bool:
    """Lists find a fault far sooner than the checks that then name it. With `shared`, steps lie in the call's pool."""
    parents, slots, resume = tables
    used = [target for *_, target in rows] if shared else []
    for n, length, source, target in rows:
        if length > bounds.width or (parents and not all(-1 <= parents[n][t] < t for t in range(1, length))):
            return False
        own = [slot for slot in slots[n][:length] if slot > bounds.padding] if slots else []
        if resume and resume[n] and source >= 0:
            if not 0 < resume[n] <= bounds.width or (first := slots[n][resume[n] - 1]) <= bounds.padding:
                return False
            own += [] if first in own else [first]
        if shared and target in own:
            own.remove(target)
        used += own
    return len(set(used)) == len(used) and max(used, default=-1) < bounds.size


def list_visits(drafts: Drafts, bounds: Bounds, cu_seqlens: Tensor | None, tokens: int, sequences: Sequences) -> Visits:
    """A token that does not follow the one before it is reached again from the start. Bad values raise."""
    rows, table, paths = list_rows(sequences), [0] * 3 * sequences.size, {}
    parents, slots, resume = (x if x is None else x.tolist() for x in (drafts.parents, drafts.slots, drafts.resume))
    if not _is_right(rows, (parents, slots, resume), bounds, drafts.states is None):
        found = {n: route for n, _, *route in rows}
        reads, writes = torch.tensor([found.get(n, (-1, -1)) for n in range(sequences.size)], device="cpu").unbind(1)
        generic.check_values(drafts, bounds, cu_seqlens, tokens, Routes(reads, writes, writes < 0))
    for n, length, source, target in rows:
        first = len(table)
        chains: list[list[int]] = [[]]
        for t in range(length):
            parent = parents[n][t] if parents and t else t - 1
            chains.append([*chains[parent + 1], t])
            for count, token in enumerate([t] if parent == t - 1 else chains[-1]):
                table += token, count == 0 and parent != t - 1, -1
            if slots and slots[n][t] > bounds.padding:
                table[-1] = slots[n][t]
        if slots and resume and resume[n] and source >= 0:
            source = slots[n][resume[n] - 1]
        table[3 * n : 3 * n + 3] = source, first, len(table)
        paths[target] = [sum(1 << token for token in chain) for chain in chains[1:]]
    return Visits(array("q", table), paths)


def plan_commit(commit: Commit, gpu: Gpu) -> list[Launch]:
    bounds, scalars = commit.bounds, commit[-2:]

    def start(tensors: Sequence[Any]) -> None:
        state, accepted, slots, states, *_ = given = Commit._make((*tensors, *scalars))
        rows = list_rows(list_sequences(len(accepted), 0, None, given.slots, len(state)))
        counts, table = accepted.tolist(), slots.tolist()
        steps = [table[n][counts[n] - 1] if 0 < counts[n] <= bounds.width else -1 for n, *_ in rows]
        if any(
            counts[n] and not bounds.padding < step < bounds.size for (n, *_), step in zip(rows, steps, strict=True)
        ):
            generic.check_accepted(slots, accepted, bounds, given.routes().padding)
        for (_, _, source, target), step in zip(rows, steps, strict=True):
            if step >= 0:
                state[target].copy_((state if states is None else states)[step])
            elif source < 0:
                state[target].zero_()

    return [Launch(start, commit[:-2])]
