"""Find the documents of a packed batch once for a whole model. transformers does not show its layers `position_ids`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

OFFSETS = "deltaflux_cu_seqlens"
"""The keyword that takes them to the layers, as offsets into the rows of the batch laid end to end."""

_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")
_CACHES = ("cache", "past_key_values")


def document_offsets(starts: Tensor) -> Tensor | None:
    """From [B, T - 1] flags of which tokens after a row's first start a document. None if no row has two."""
    if not torch.compiler.is_compiling() and not starts.any():
        return None
    flags = torch.nn.functional.pad(starts, (1, 0), value=True).flatten()
    return torch.nn.functional.pad(flags.nonzero()[:, 0].int(), (0, 1), value=flags.shape[0])


def _starts(given: dict[str, Tensor]) -> Tensor | None:
    """Positions count as they do for attention: where there is neither a mask nor a cache to continue."""
    if "seq_idx" in given:
        return given["seq_idx"].diff() != 0
    positions, tokens = given.get("position_ids"), given.get("input_ids", given.get("inputs_embeds"))
    if positions is None or tokens is None or any([name in given for name in ("attention_mask", *_CACHES)]):
        return None
    if positions.dim() == 3 and positions.shape[0] == 3:  # Time, height and width. Otherwise the text's come first.
        return None
    return ((positions[0] if positions.dim() == 3 else positions).diff() <= 0).expand(tokens.shape[0], -1)


def with_boundaries(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A text model's `forward` that passes the offsets of packed documents down."""

    @functools.wraps(forward)
    def forward_with_boundaries(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {name: x for name, x in (*zip(_POSITIONAL, args, strict=False), *kwargs.items()) if x is not None}
        packed = "cu_seq_lens_q" in given
        if not packed and (starts := _starts(given)) is not None:
            kwargs[OFFSETS] = document_offsets(starts)
            if torch.compiler.is_compiling():
                packed = self.training  # A graph has offsets in any case, and outside training its cache may be wanted.
            elif (packed := kwargs[OFFSETS] is not None) and starts.shape[0] == 1:
                kwargs["cu_seq_lens_q"] = kwargs.pop(OFFSETS)  # Some kinds of attention take them only under this name.
        if packed and len(args) < len(_POSITIONAL) and not any([x in given for x in (*_CACHES, "use_cache")]):
            kwargs["use_cache"] = False  # The default cache cannot be continued, and makes attention mix documents.
        return forward(self, *args, **kwargs)

    return forward_with_boundaries
