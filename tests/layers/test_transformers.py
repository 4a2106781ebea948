"""Tiny random models of each family, patched, against the same models as transformers runs them."""

import functools
import importlib
import importlib.util
import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cases import DEVICE
from deltaflux.integrations.transformers import layer, patch, patching, unpatch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.xdist_group("transformers")

FAMILIES = [name for name in patching.FAMILIES if importlib.util.find_spec(f"transformers.models.{name}")]
FORMS = ["qwen3_5", "qwen3_next", "olmo_hybrid"]  # One for each layout of the projections.
SIZES = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=3, initializer_range=0.2)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16, pad_token_id=0, eos_token_id=None)
SIZES |= dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=24)
SIZES |= dict(moe_intermediate_size=8, shared_expert_intermediate_size=8, num_experts=2, num_experts_per_tok=2)
QWEN4 = dict(hc_count=2, hc_lowrank=4, output_gate_type="sigmoid", indexer_n_heads=1, indexer_kv_heads=1)
QWEN4 |= dict(indexer_head_dim=16, indexer_budget=256, indexer_compress_ratio=4)
ROLLS_BACK = hasattr(transformers.Cache, "get_recurrent_states_to_keep")  # Older caches only drop unused inputs.
PLAIN = "torch_chunk_gated_delta_rule torch_recurrent_gated_delta_rule causal_conv1d_fn causal_conv1d_update"


def modeling(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.fixture(autouse=True)
def _plain_transformers(monkeypatch):
    """Unpatched models run their own PyTorch code in full float32, even if FLA is installed."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for module in map(modeling, FAMILIES):
        for name in PLAIN.split():
            monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))
    yield
    unpatch()


def make_model(family, **sizes):
    torch.manual_seed(0)
    cls = getattr(modeling(family), patching.FAMILIES[family].prefix.removesuffix("Text") + "ForCausalLM")
    sizes = SIZES | (QWEN4 if family.startswith("qwen4") else {}) | sizes
    config = cls.config_class(**sizes, layer_types=["linear_attention", "full_attention", "linear_attention"])
    model = cls(config).to(DEVICE).eval()
    with torch.no_grad():
        for name, x in model.named_parameters():
            if name.endswith("A_log"):
                x.uniform_(-5, -3)  # As initialised, the state is forgotten within a few tokens.
            elif name.endswith("norm.weight") and "linear_attn" in name:
                x.uniform_(0.5, 1.5)
    return model


def ids(*shape):
    return torch.randint(1, 64, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def left_padded(batch=2, tokens=7):
    mask = torch.ones(batch, tokens, dtype=torch.long, device=DEVICE)
    mask[0, :3] = 0
    return {"input_ids": ids(batch, tokens) * mask, "attention_mask": mask}


def with_gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits)
    gradients = torch.autograd.grad((logits * weights).sum(), list(model.parameters()), allow_unused=True)
    return [logits, *(x for x in gradients if x is not None)]


def assert_near(actual, expected, tolerance=2e-4):
    for x, y in zip(actual, expected, strict=True):
        assert x.shape == y.shape
        assert (x - y).norm() <= tolerance * y.norm()


@pytest.fixture
def calls(monkeypatch):
    """The names of the operations that patched layers have run."""
    seen = set()

    def spy(function, *args, **kwargs):
        seen.add(function.__name__)
        return function(*args, **kwargs)

    for name in RUN | TRAIN | STEP:
        monkeypatch.setattr(layer, name, functools.partial(spy, getattr(layer, name)))
    return seen


RUN = {"causal_conv1d", "chunk_gated_delta_rule", "gated_rms_norm"}
TRAIN = {"causal_conv1d_split", "chunk_gated_delta_rule", "gated_rms_norm"}  # With one projection for q, k and v.
STEP = {"causal_conv1d_update", "decode_gated_delta_rule", "gated_rms_norm"}


def generate(model, inputs, **options):
    """The tokens, and the logits of each step."""
    options |= {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(**inputs, **options)
    return result.sequences, torch.stack(result.logits)


def assert_same_generation(actual, expected):
    assert torch.equal(actual[0], expected[0])
    assert_near(actual[1:], expected[1:])


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_generated_tokens(family, calls):
    model, inputs = make_model(family), left_padded(2, 70)
    expected, generated = with_gradients(model, model(**inputs).logits), generate(model, left_padded())
    assert not calls
    patch(family)
    assert_near(with_gradients(model, model(**inputs).logits), expected)
    assert calls == (TRAIN if patching.FAMILIES[family].project is layer.project_qwen3_5 else RUN)
    calls.clear()
    assert_same_generation(generate(model, left_padded()), generated)
    assert calls == RUN | STEP


@pytest.mark.parametrize("family", FORMS)
def test_beam_search_on_a_model_loaded_later(family, calls):
    sizes = {"linear_value_head_dim": 16, "linear_conv_kernel_dim": 3}
    expected = generate(make_model(family, **sizes), left_padded(), num_beams=3)
    patch(family)
    assert_same_generation(generate(make_model(family, **sizes), left_padded(), num_beams=3), expected)
    assert calls == RUN | STEP


def run_pieces(model, pieces, cache):
    return torch.cat([model(piece, None, None, cache, use_cache=True).logits for piece in pieces], dim=1)


@pytest.mark.parametrize("family", FORMS)
@torch.no_grad()
def test_a_cache_passes_between_patched_and_unpatched_models(family):
    model, x = make_model(family), ids(2, 30)
    expected, pieces = model(x).logits, x.split([2, 1, 9, 2, 1, 7, 1, 7], dim=1)
    cache, logits = transformers.DynamicCache(config=model.config), []
    for switch, some in ((patch, pieces[:3]), (lambda _: unpatch(), pieces[3:5]), (patch, pieces[5:])):
        switch(family)
        logits.append(run_pieces(model, some, cache))
    assert_near([torch.cat(logits, dim=1)], [expected])
    assert getattr(cache.layers[0], "cumulative_length_linear", 30) == 30


def test_gradients_flow_through_a_cache():
    model, x = make_model("qwen3_5"), ids(2, 12)
    expected = with_gradients(model, model(x).logits)
    patch("qwen3_5")
    logits = run_pieces(model, x.split([6, 1, 5], dim=1), transformers.DynamicCache(config=model.config))
    assert_near(with_gradients(model, logits), expected)


@pytest.mark.parametrize("family", ["qwen3_5", "olmo_hybrid"])
@torch.no_grad()
def test_a_cache_that_records_its_past_rolls_back(family):
    model, x = make_model(family), ids(1, 16)
    expected, cache = model(x).logits, transformers.DynamicCache(config=model.config)
    cache.activate_past_recording(**{"recurrent_states_to_keep": 3} if ROLLS_BACK else {})
    patch(family)
    assert_near([run_pieces(model, x[:, :12].split([1, 1, 8, 2], dim=1), cache)], [expected[:, :12]])
    cache.crop(-4 if ROLLS_BACK else 0)
    start = 8 if ROLLS_BACK else 12
    assert_near([run_pieces(model, x[:, start:].split(3, dim=1), cache)], [expected[:, start:]])


@pytest.mark.skipif(not ROLLS_BACK, reason="this transformers has no assisted decoding for these models")
def test_assisted_decoding():
    model, prompt = make_model("qwen3_5"), torch.arange(1, 64, device=DEVICE).repeat(1, 2)
    expected = generate(model, {"input_ids": prompt})
    patch("qwen3_5")
    assert_same_generation(generate(model, {"input_ids": prompt}, prompt_lookup_num_tokens=3), expected)


@pytest.mark.usefixtures("compile_fully")
def test_generation_with_a_compiled_static_cache():
    model = make_model("qwen3_5")
    expected = generate(model, left_padded())
    patch("qwen3_5")
    graphs = []
    config = transformers.CompileConfig(fullgraph=True)
    if DEVICE.type == "cpu":
        config = transformers.CompileConfig(fullgraph=True, mode=None, backend="aot_eager")
        config._compile_all_devices = True
    torch._dynamo.utils.counters.clear()
    for _ in range(2):
        actual = generate(model, left_padded(), cache_implementation="static", compile_config=config)
        assert_same_generation(actual, expected)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1] > 0


LENGTHS = [5, 1, 67, 7]


def packing(lengths=LENGTHS):
    lengths = torch.tensor(lengths, device=DEVICE)
    return {
        "position_ids": torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None],
        "seq_idx": torch.repeat_interleave(lengths).int()[None],
        "cu_seq_lens_q": torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
    }


def alone(model, x):
    return torch.cat([model(document).logits for document in x.split(LENGTHS, dim=1)], dim=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_batch_matches_its_documents_alone(family):
    model, x, packed = make_model(family), ids(1, 80), packing()
    expected = with_gradients(model, alone(model, x))
    patch(family)
    for names in ([], ["seq_idx"], ["seq_idx", "cu_seq_lens_q"]):
        logits = model(x, **{name: packed[name] for name in ["position_ids", *names]}).logits
        assert_near(with_gradients(model, logits), expected)


@torch.no_grad()
def test_positions_that_only_rise_are_one_document():
    model, x, positions = make_model("qwen3_5"), ids(2, 9), torch.arange(9, device=DEVICE).square()[None]
    expected = model(x, position_ids=positions)
    patch("qwen3_5")
    actual = model(x, position_ids=positions)
    assert_near([actual.logits], [expected.logits])
    assert actual.keys() == expected.keys()


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_several_packed_rows_with_checkpointing_and_compiled(compile_fully):
    model, x, positions = make_model("qwen3_5"), ids(2, 80), packing()["position_ids"]
    expected = with_gradients(model, alone(model, x))
    patch("qwen3_5")
    inputs = {"input_ids": x, "position_ids": positions}
    assert_near(with_gradients(model, compile_fully(model.train())(**inputs).logits), expected)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_near(with_gradients(model, model(**inputs).logits), expected)


@torch.no_grad()
def test_a_layer_on_its_own_takes_either_kind_of_boundary():
    model, packed = make_model("qwen3_5"), packing()
    mixer, x = model.model.layers[0].linear_attn, model.model.embed_tokens(ids(1, 80))
    expected = torch.cat([mixer(document) for document in x.split(LENGTHS, dim=1)], dim=1)
    patch("qwen3_5")
    cache = transformers.DynamicCache(config=model.config)
    assert_near([mixer(x, seq_idx=packed["seq_idx"]), mixer(x, cache, **packed)], [expected] * 2)
    with pytest.raises(ValueError, match="packed documents cannot continue a cache"):
        mixer(x, cache, **packed)
    with pytest.raises(ValueError, match="packed into B = 1, got B = 2"):
        mixer(x.expand(2, -1, -1), **packed)


@torch.no_grad()
def test_modules_with_the_hooks_of_a_device_map(calls):
    """They keep their class's `forward` as a bound method, and the convolution's weight is fetched by its hook."""
    model, x = make_model("qwen3_5"), ids(1, 9)
    expected, conv = model(x).logits, model.model.layers[0].linear_attn.conv1d
    for module in model.modules():
        module._old_forward = module.forward
        module.forward = functools.partial(lambda self, *args, **kwargs: self._old_forward(*args, **kwargs), module)
    weight = conv.weight.clone()
    conv._hf_hook = SimpleNamespace(
        pre_forward=lambda conv: conv.weight.copy_(weight), post_forward=lambda conv, _: conv.weight.zero_()
    )
    conv.weight.zero_()
    patch("qwen3_5")
    assert_near([model(x).logits], [expected])
    assert calls == RUN
    calls.clear()
    unpatch()
    assert torch.equal(model(x).logits, expected)
    assert not calls


def test_the_example_on_a_saved_model(tmp_path, capsys):
    make_model("qwen3_5").save_pretrained(tmp_path)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/speed_up_transformers.py"))
    example["main"]([str(tmp_path), "--tokens", "20"])
    report = r"read 20 tokens .*x\ngenerate .*x\nThe logits differ by (\S+) .* (\d+) of 16 generated tokens"
    difference, same = re.search(report, capsys.readouterr().out).groups()
    assert same == "16" or DEVICE.type == "cuda"
    assert 0 < float(difference) < (0.1 if DEVICE.type == "cuda" else 1e-4)


def forwards():
    names = [x for family in FAMILIES for x in vars(modeling(family)).values()]
    return [x.forward for x in names if isinstance(x, type) and issubclass(x, torch.nn.Module)]


def test_patching_twice_is_undone_at_once():
    before = forwards()
    patch()
    patch()
    assert sum(x is not y for x, y in zip(before, forwards(), strict=True)) == 3 * len(FAMILIES)
    unpatch()
    unpatch()
    assert forwards() == before


def forward_with_a_new_part(self, hidden_states, cache=None, attention_mask=None, **kwargs):
    return self.out_proj(hidden_states * self.query_scale)


def test_what_cannot_be_patched_is_refused_and_nothing_changes(monkeypatch):
    module = modeling("olmo_hybrid")  # The last to be patched.
    for target, name, value, message in [
        (importlib.import_module("transformers"), "__version__", "5.16.2", "cannot patch transformers 5.16.2"),
        (importlib.import_module("transformers"), "__version__", "6.0.0.dev0", "knows versions 5.17"),
        (module, "OlmoHybridRMSNormGated", None, "has no class OlmoHybridRMSNormGated"),
        (module.OlmoHybridGatedDeltaNet, "forward", lambda self, x: x, "forward takes self, x"),
        (module.OlmoHybridGatedDeltaNet, "forward", forward_with_a_new_part, "forward uses query_scale"),
    ]:
        with monkeypatch.context() as changes:
            changes.setattr(target, name, value)
            before = forwards()
            with pytest.raises(RuntimeError, match=message):
                patch()
            assert forwards() == before
    with pytest.raises(ValueError, match=r"model_types must be among qwen3_next.*got 'llama'"):
        patch("llama")


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "keys", "values"), [("qwen3_5", 128, 128), ("olmo_hybrid", 96, 192)])
def test_bfloat16_at_real_head_sizes_is_as_accurate_as_transformers(family, keys, values):
    model = make_model(family, linear_key_head_dim=keys, linear_value_head_dim=values).bfloat16().float()
    x = ids(2, 200)

    def results():
        with torch.no_grad():
            steps = run_pieces(model, x.split([150, 48, 1, 1], dim=1), transformers.DynamicCache(config=model.config))
        logits, *gradients = with_gradients(model, model(x).logits)
        return steps, logits, torch.cat([y.flatten() for y in gradients])

    exact = results()
    model.bfloat16()
    plain = results()
    patch(family)
    for ours, theirs, expected in zip(results(), plain, exact, strict=True):
        assert (ours - expected).norm() <= 1.5 * (theirs - expected).norm()
