"""Run a stage on real tensors: validate, choose a back end, and launch."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from deltaflux.ops.stages import generic
from deltaflux.ops.stages.problems import WU, Cumsum, Kkt, Output, Solve, States, count_sequences, wide_dtype
from deltaflux.runtime import dispatch, replay
from deltaflux.runtime.devices import describe_gpu
from deltaflux.runtime.operation import Fields, Operation, Results
from deltaflux.runtime.sequences import check_offsets

_MOST_KEYS = 256
_MOST_HOPPER_KEYS = 128
_PACKAGES = {"hopper": "hopper", "triton": "portable"}


def _triton_limit(problem: Any) -> str | None:
    if reason := dispatch.float64_limit(wide_dtype(problem)):
        return reason
    if problem[0].shape[3] > _MOST_KEYS:
        return f"it takes K up to {_MOST_KEYS}, got {problem[0].shape[3]}"
    return None


def _hopper_limit(problem: States) -> str | None:
    k, w, u = problem[:3]
    if k.shape[3] > _MOST_HOPPER_KEYS:
        return f"it takes K up to {_MOST_HOPPER_KEYS}, got {k.shape[3]}"
    if not k.dtype == w.dtype == u.dtype:
        return f"it needs k, w and u of one dtype, got {k.dtype}, {w.dtype} and {u.dtype}"
    if (k.shape[3] | u.shape[3]) * k.element_size() % 16:
        return f"it needs K and V to be multiples of {16 // k.element_size()}, got {k.shape[3]} and {u.shape[3]}"
    return _triton_limit(problem)


def _is_empty(problem: Any) -> bool:
    return problem[0].shape[1] == 0 or count_sequences(problem[0], problem.cu_seqlens) == 0


def _check_offsets(problem: Any) -> None:
    if problem.cu_seqlens is not None:
        check_offsets(problem.cu_seqlens, problem[0].shape[1], single=False)


class _Stage(NamedTuple):
    problem: Any
    in_torch: Callable[[Any], Results]  # Its name is also that of the kernels' modules, each of which has a `plan`.
    limits: Mapping[str, Callable[[Any], str | None]] = {"triton": _triton_limit}

    def choose(self, problem: Any) -> str:
        limits = {**self.limits, "torch": lambda problem: None}
        backend = dispatch.choose(limits, problem, problem[0].device, problem.backend)
        return "torch" if _is_empty(problem) else backend

    def run_torch(self, problem: Any) -> Results:
        _check_offsets(problem)
        with torch.autocast(problem[0].device.type, enabled=False):
            return generic.without_tokens(problem) if _is_empty(problem) else self.in_torch(problem)

    def run(self, inputs: Fields, options: Fields) -> Results:
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        key = (self.problem, tf32, options)
        if results := replay.replay(inputs, key):
            return results  # type: ignore[no-any-return]
        problem = self.problem(*inputs, *options).check()
        if (backend := self.choose(problem)) == "torch":
            return self.run_torch(problem)
        kernels = importlib.import_module(f"{__package__}.{_PACKAGES[backend]}.{self.in_torch.__name__}")
        device, outputs = problem[0].device, problem.new_outputs()
        launches = kernels.plan(problem, outputs, describe_gpu(device), tf32)
        replay.run_and_record(launches, inputs, key, outputs, lambda: _check_offsets(problem))
        return outputs  # type: ignore[no-any-return]

    def operation(self, name: str, tensors: str, options: str = "", results: int = 1) -> Operation:
        return Operation(
            name=name,
            schema=f"{tensors}, Tensor? cu_seqlens, {options}str? backend",
            results=results,
            problem=self.problem,
            check=self.problem.check,
            uses_kernel=lambda problem: self.choose(problem) != "torch",
            run=self.run,
            run_torch=self.run_torch,
        )


CUMSUM = _Stage(Cumsum, generic.cumsum, {}).operation("chunk_cumsum", "Tensor g")
SOLVE = _Stage(Solve, generic.solve).operation("solve_tril", "Tensor A", "ScalarType? output_dtype, ")
KKT = _Stage(Kkt, generic.kkt).operation("chunk_kkt", "Tensor k, Tensor beta, Tensor G")
W_U = _Stage(WU, generic.w_u).operation(
    "chunk_w_u", "Tensor k, Tensor v, Tensor beta, Tensor A_inv, Tensor G", results=2
)
STATES = _Stage(States, generic.states, {"hopper": _hopper_limit, "triton": _triton_limit}).operation(
    "chunk_fwd_h", "Tensor k, Tensor w, Tensor u, Tensor G, Tensor? initial_state", "bool output_final_state, ", 3
)
OUTPUT = _Stage(Output, generic.output).operation(
    "chunk_fwd_o", "Tensor q, Tensor k, Tensor v_new, Tensor h, Tensor G", "float? scale, "
)
