import pytest

from cases import BF16, DEVICE, FP16
from deltaflux import chunk_gated_delta_rule, recurrent_gated_delta_rule
from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.dispatch import why_unusable

_VARIANTS = ["torch", "cpu", "cpu-recurrent", "triton", "triton-recurrent"]
_VARIANTS += [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "hopper-wide", "hopper-cut")]


@pytest.fixture(params=_VARIANTS)
def variant(request):
    return request.param


@pytest.fixture
def backend(variant, monkeypatch):
    """Each back end, with each of its kernels and configurations forced in turn, whatever the size of the inputs."""
    name = variant.split("-")[0]
    if reason := why_unusable(name, DEVICE):
        pytest.skip(reason)
    monkeypatch.setattr(backends, "recurrent_tokens", lambda *_: 2**31 if variant == "triton-recurrent" else 0)
    if variant == "triton-recurrent" and DEVICE.type == "cpu":
        # The interpreter's time goes by the number of programs.
        kernels = backends.kernels("portable.recurrent")
        shipped = kernels.configs
        monkeypatch.setattr(kernels, "configs", lambda problem: [shipped(problem)[0]._replace(values=64)])
    if name == "hopper":
        module, config = backends.kernels("hopper.schedule"), backends.kernels("hopper.config")

        def schedule_for(problem, scan, gpu, every):
            wide, total = config.widest(problem) == config.WIDE, problem.v.shape[0] * problem.v.shape[1]
            if variant == "hopper-wide" and not wide:
                pytest.skip("the wide configuration is not used for these inputs")
            if variant != "hopper-cut":
                return module.Schedule(0 if variant == "hopper-wide" else problem.sequences)
            # The longest sequence runs narrow, and the others wide.
            whole = module.Schedule(1 if wide else problem.sequences, ordered=problem.cu_seqlens is not None)
            spacing = 129 + total // 32
            if total < 2 * spacing:
                pytest.skip("nothing to cut")
            return (
                whole if problem.batch_invariant else whole._replace(cuts=total // spacing, spacing=spacing, longest=0)
            )

        monkeypatch.setattr(module, "schedule_for", schedule_for)
        monkeypatch.setattr(module, "most_cuts", lambda *_: 32 if variant == "hopper-cut" else 0)
    return name


def _is_slow_to_interpret(v, function):
    """The recurrent kernel works in float32 whatever its inputs are, so little is lost without float16."""
    if function is recurrent_gated_delta_rule:
        return v.dtype == FP16 or v.shape[0] * v.shape[1] > 330
    return v.shape[3] > 256 and v.dtype != BF16


@pytest.fixture
def run(variant, backend):
    """Call the back end on a dict of inputs. Inputs outside its documented limits skip the test."""
    function = recurrent_gated_delta_rule if variant.endswith("recurrent") else chunk_gated_delta_rule

    def call(inputs):
        if reason := backends.LIMITS[backend](Problem(**inputs)):
            pytest.skip(reason)
        if backend == "triton" and DEVICE.type == "cpu" and _is_slow_to_interpret(inputs["v"], function):
            pytest.skip("too slow in the interpreter")
        return function(**inputs, backend=backend)

    return call
