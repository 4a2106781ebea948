"""Inputs for the gated delta rule, and the one list of cases that every back end runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn.functional import normalize

from deltaflux import reference
from deltaflux.bench.accuracy import result_error

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
PER_TOKEN = ("q", "k", "v", "g", "beta")
TOLERANCE = {FP64: 1e-12, FP32: 1e-5, FP16: 2e-3, BF16: 6e-3}
# The interpreter is slow, so most cases have small heads there. K and V differ, so that a transposed state shows.
KEYS, VALUES = (128, 192) if DEVICE.type == "cuda" else (32, 24)


@dataclass(frozen=True)
class Case:
    """Unit keys, a random initial state, and decay slow enough for a fault in the state to show."""

    tokens: int = 150
    batch: int = 1
    offsets: tuple[int, ...] | None = None
    key_heads: int = 1
    heads: int = 2
    keys: int = KEYS
    values: int = VALUES
    dtype: torch.dtype = BF16
    raw: bool = False  # Norms, gate and sigmoid are left to the call.
    state_v_first: bool = False
    edit: Callable[[dict], object] | None = None

    def inputs(self, device=DEVICE, seed=0):
        """Keyword arguments for `chunk_gated_delta_rule`. On the CPU and a GPU they have the same values."""
        random = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        rows, state = (self.batch, self.tokens), (self.keys, self.values)
        sequences = self.batch if self.offsets is None else len(self.offsets) - 1
        x = {name: random(*rows, self.key_heads, self.keys) for name in "qk"}
        x |= {"v": random(*rows, self.heads, self.values), "g": random(*rows, self.heads)}
        x |= {"beta": random(*rows, self.heads), "output_final_state": True, "state_v_first": self.state_v_first}
        x["initial_state"] = random(sequences, self.heads, *(state[::-1] if self.state_v_first else state))
        if self.offsets is not None:
            x["cu_seqlens"] = torch.tensor(self.offsets)
        if self.raw:
            x |= {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
            x |= {"A_log": torch.linspace(-6, -2, self.heads), "dt_bias": random(self.heads)}
        else:
            x |= {name: normalize(x[name], dim=-1) for name in "qk"}
            x |= {"g": -0.002 * x["g"].sigmoid(), "beta": x["beta"].sigmoid()}
        if self.edit:
            self.edit(x)
        typed = (
            [name for name in x if torch.is_tensor(x[name]) and name != "cu_seqlens"] if self.dtype == FP64 else "qkv"
        )
        return to(device, x | {name: x[name].to(self.dtype) for name in typed})


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def decode_inputs(case, slots=None, pool_size=None, device=DEVICE):
    """Keyword arguments for `decode_gated_delta_rule`. With `slots`, the state is a random pool."""
    inputs = case.inputs(device)
    inputs["state"] = inputs.pop("initial_state")
    del inputs["output_final_state"]
    if slots is not None:
        pool = torch.randn(pool_size, *inputs["state"].shape[1:], generator=torch.Generator().manual_seed(1))
        inputs |= {"state": pool.to(inputs["state"]), "state_indices": torch.tensor(slots, device=device)}
    return inputs


def to(device, inputs):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}


def error_of(result, inputs):
    """Against the float64 recurrence, run on the CPU."""
    return result_error([x if x is None else x.cpu() for x in result], reference.gated_delta_rule(**to("cpu", inputs)))


def assert_right(result, inputs):
    o, final_state = result
    assert (o.shape, o.dtype, o.is_contiguous()) == (inputs["v"].shape, inputs["v"].dtype, True)
    assert (final_state is not None) == inputs.get("output_final_state", False)
    if final_state is not None:
        assert (final_state.dtype, final_state.is_contiguous()) == (FP64 if o.dtype == FP64 else FP32, True)
    assert error_of(result, inputs) <= TOLERANCE[o.dtype]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _set(**values):
    return lambda x: x.update(values)


def _cast(**dtypes):
    return lambda x: x.update({name: x[name].to(dtype) for name, dtype in dtypes.items()})


def _scale(**factors):
    return lambda x: x.update({name: x[name] * factor for name, factor in factors.items()})


def _gates(value, tokens=slice(None)):
    return lambda x: x["g"][:, tokens].fill_(value)


def _no_decay_and_a_silent_span(x):
    x["g"].zero_()
    x["beta"][:, 40:120] = 0


def _extreme_raw_gates(x):
    x["g"][:, 10], x["g"][:, 50:90], x["g"][:, 100:] = 1e4, -1e4, -15
    x["beta"][:, 20], x["beta"][:, 30] = 1e4, -1e4


def _uneven_rows(x):
    sizes = torch.logspace(-4, 3, x["k"].shape[1])[torch.randperm(x["k"].shape[1], generator=torch.Generator())]
    x["q"], x["k"] = x["q"] * sizes.flip(0)[:, None, None], x["k"] * sizes[:, None, None]
    x["q"][:, 5], x["k"][:, 9] = 0, 0


def _long_keys(decay):
    """beta |k|^2 is far above 2, so the state grows with every token unless the decay stops it."""

    def edit(x):
        x["k"] = 12 * x["k"]
        x["g"].fill_(decay)

    return edit


def _nan_past(token):
    return lambda x: [x[name][:, token:].fill_(torch.nan) for name in PER_TOKEN]


def _in_each_dtype(cases, dtypes=(BF16, FP16, FP32)):
    names = {BF16: "bf16", FP16: "fp16", FP32: "fp32", FP64: "fp64"}
    return {f"{name}-{names[d]}": replace(case, dtype=d) for name, case in cases.items() for d in dtypes}


RAGGED = Case(tokens=330, offsets=(0, 1, 64, 129, 129, 330))
_SIZES = ((5, 7), (64, 128), (96, 192), (100, 100), (128, 128), (160, 128), (256, 512))

CASES = {
    **{f"{tokens}-tokens": Case(tokens=tokens, batch=2) for tokens in (0, 1, 15, 63, 64, 65, 128, 700)},
    "empty-batch": Case(batch=0),
    "equal-heads": Case(key_heads=3, heads=3),
    "three-to-a-group": Case(key_heads=2, heads=6, tokens=70),
    "no-states": Case(edit=_set(initial_state=None, output_final_state=False)),
    "no-initial-state": replace(RAGGED, edit=_set(initial_state=None)),
    "scale": Case(edit=_set(scale=-1.7)),
    "v-first": replace(RAGGED, state_v_first=True),
    "narrow-gates-and-state": replace(
        RAGGED, edit=_cast(g=BF16, beta=FP16, initial_state=BF16, cu_seqlens=torch.int32)
    ),
    "wide-gates-and-state": Case(edit=_cast(g=FP64, beta=FP64, initial_state=FP64)),
    "narrow-raw-gates": Case(raw=True, edit=_cast(g=BF16, beta=BF16, A_log=BF16, dt_bias=BF16)),
    "no-dt-bias": Case(raw=True, edit=_set(dt_bias=None)),
    "negative-eigenvalues": Case(raw=True, edit=_set(allow_neg_eigval=True)),
    "empty-in-the-middle": Case(tokens=256, offsets=(0, 128, 128, 256)),
    "empty-first": Case(tokens=64, offsets=(0, 0, 64)),
    "empty-last": Case(tokens=64, offsets=(0, 64, 64)),
    "only-an-empty-sequence": Case(tokens=0, offsets=(0, 0)),
    "empty-sequence-and-spare-rows": Case(tokens=20, offsets=(0, 0), edit=_nan_past(0)),
    "no-sequences": Case(tokens=20, offsets=(0,)),
    "rows-before-the-first-offset": Case(tokens=100, offsets=(30, 45, 100)),
    "many-short-sequences": Case(tokens=60, offsets=(*range(0, 60, 3), 60)),
    "odd-sizes": Case(batch=2, tokens=3, key_heads=2, heads=4, keys=5, values=7, dtype=FP32),
    "one-column": Case(keys=1, values=1, tokens=20, dtype=FP32),
    "eight-columns": Case(keys=32, values=8, tokens=70),
    "short-keys": Case(keys=8, values=8),
    "larger-than-the-kernels": Case(keys=300, values=40, tokens=70),
    "float16-state-beyond-its-range": Case(dtype=FP16, edit=_scale(initial_state=1e7, q=1e-3)),
    "float16-large-values": Case(dtype=FP16, edit=_scale(v=1.2e4, initial_state=5e4)),
    "float16-small-state": Case(dtype=FP16, edit=_scale(v=1e-3, beta=1e-4, initial_state=1e-7, q=1e5)),
    "float16-large-scores": Case(dtype=FP16, edit=_scale(q=5e4, k=30, beta=1e-3, v=1e-2, initial_state=1e-3)),
    **_in_each_dtype({"plain": Case(), "ragged-raw": replace(RAGGED, raw=True)}, (BF16, FP16, FP32, FP64)),
    **_in_each_dtype({f"heads-{k}x{v}": Case(tokens=70, heads=1, keys=k, values=v, raw=True) for k, v in _SIZES}),
    **_in_each_dtype(
        {
            "rows-past-the-last-offset": Case(tokens=256, offsets=(0, 70, 200), edit=_nan_past(200)),
            "strong-decay": Case(edit=_gates(-28)),
            "strong-then-slow-decay": Case(edit=_gates(-28, slice(0, 150, 9))),
            "reset": Case(edit=_gates(-torch.inf, 70)),
            "huge-first-gate": Case(edit=_gates(-1e5, 0)),
            "no-decay": Case(edit=_no_decay_and_a_silent_span),
            "extreme-raw-gates": Case(raw=True, edit=_extreme_raw_gates),
            "uneven-and-zero-rows": Case(raw=True, edit=_uneven_rows),
            "long-keys-under-strong-decay": Case(edit=_long_keys(-28)),
        }
    ),
}
GROWING = Case(tokens=20, heads=1, keys=32, edit=_long_keys(-0.001))
