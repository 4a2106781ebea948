"""A small valid call of every public operation, for tests that treat them all alike."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import deltaflux
from cases import BF16, DEVICE, FP32, KEYS, VALUES

# N sequences are packed into T tokens, which have Z chunks, and take slots from a pool of S.
SIZES = {"B": 1, "T": 20, "N": 2, "Z": 2, "S": 5, "H": 1, "G": 2, "K": KEYS, "V": VALUES, "C": 64, "1": 1}
SIZES |= {"D": 24, "W": 4, "L": 4, "M": 7, "P": 3}
INDICES = {"cu_seqlens": [0, 3, 20], "state_indices": [4, 1]}
_FLOAT32 = {"g", "beta", "G", "A", "A_inv", "A_log", "dt_bias", "weight", "bias", "B", "C"}


class Call(NamedTuple):
    function: Callable
    axes: str  # A letter of SIZES for each axis of each tensor, and a star if that is float32 in this call alone.
    writes: bool = False

    def shapes(self):
        return dict(field.rstrip("*").split("=") for field in self.axes.split())

    def tensors(self):
        generator, tensors = torch.Generator().manual_seed(0), {}
        for name, axes in self.shapes().items():
            if name in INDICES:
                tensors[name] = torch.tensor(INDICES[name], device=DEVICE)
            else:
                dtype = FP32 if name in _FLOAT32 or f"{name}={axes}*" in self.axes.split() else BF16
                x = torch.randn([SIZES[axis] for axis in axes], generator=generator) / 8
                tensors[name] = x.to(DEVICE, dtype)
        return tensors


_RAW = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
_STATE = {"output_final_state": True}
_RULE = "q=BTHK k=BTHK v=BTGV g=BTG beta=BTG A_log=G dt_bias=G cu_seqlens=+"
_STEP = "q=N1HK k=N1HK v=N1GV g=N1G beta=N1G A_log=G dt_bias=G"
_POOL = "state=SGKV* state_indices=N"

CALLS = {
    "chunk": Call(partial(deltaflux.chunk_gated_delta_rule, **_RAW, **_STATE), f"{_RULE} initial_state=NGKV*"),
    "recurrent": Call(partial(deltaflux.recurrent_gated_delta_rule, **_RAW, **_STATE), f"{_RULE} initial_state=NGKV*"),
    "prefill": Call(partial(deltaflux.prefill_gated_delta_rule, **_RAW), f"{_RULE} {_POOL} out=BTGV", writes=True),
    "decode": Call(partial(deltaflux.decode_gated_delta_rule, **_RAW), f"{_STEP} {_POOL} out=N1GV", writes=True),
    "gates": Call(deltaflux.gated_delta_gates, "a=TG b=TG A_log=G dt_bias=G"),
    "norm": Call(deltaflux.gated_rms_norm, "x=TGV gate=TGV weight=V"),
    "conv": Call(
        partial(deltaflux.causal_conv1d, activation="silu", **_STATE),
        "x=BTD weight=DW bias=D initial_state=NDL cu_seqlens=+",
    ),
    "conv-update": Call(
        partial(deltaflux.causal_conv1d_update, activation="silu"),
        "x=N1D state=SDL weight=DW bias=D state_indices=N",
        writes=True,
    ),
    "ssm": Call(deltaflux.ssm_scan, "u=NTD* A=MM B=MD C=PM initial_state=NM*"),
    "cumsum": Call(deltaflux.chunk_cumsum, "g=BTG cu_seqlens=+"),
    "kkt": Call(deltaflux.chunk_kkt, "k=BTHK beta=BTG G=BTG cu_seqlens=+"),
    "solve": Call(deltaflux.solve_tril, "A=BTGC cu_seqlens=+"),
    "w-u": Call(deltaflux.chunk_w_u, "k=BTHK v=BTGV beta=BTG A_inv=BTGC G=BTG cu_seqlens=+"),
    "states": Call(
        partial(deltaflux.chunk_fwd_h, **_STATE), "k=BTHK w=BTGK u=BTGV G=BTG initial_state=NGKV* cu_seqlens=+"
    ),
    "output": Call(deltaflux.chunk_fwd_o, "q=BTHK k=BTHK v_new=BTGV h=BZGKV G=BTG cu_seqlens=+"),
}
