"""The layer against its definition, and its cache, masks and packing against the layer on single sequences."""

import copy
from functools import partial

import pytest
import torch
from torch.nn.functional import conv1d, linear, pad, silu

from cases import BF16, DEVICE, FP64
from deltaflux import reference
from deltaflux.nn import GatedDeltaNet

SIZES = {"hidden_size": 24, "expand_v": 1.5, "head_dim": 16, "num_heads": 2, "num_v_heads": 4}


def make_layer(**options):
    torch.manual_seed(0)
    layer = GatedDeltaNet(**SIZES | options)
    with torch.no_grad():
        layer.A_log.fill_(-1)  # With the drawn steps, a decay slow enough for a fault in the state to show.
        layer.o_norm.weight.uniform_(0.5, 1.5)
    return layer.to(DEVICE)


def tokens(*shape, width=24):
    return torch.randn(*shape, width, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def assert_near(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


def definition(layer, x):
    """In float64, from the stored names alone."""
    weights, x = {name: w.double() for name, w in layer.named_parameters()}, x.double()

    def projected(name, size):
        y = linear(x, weights[f"{name}_proj.weight"])
        if (w := weights.get(f"{name}_conv1d.weight")) is not None:
            y = conv1d(pad(y.mT, (w.shape[2] - 1, 0)), w, weights.get(f"{name}_conv1d.bias"), groups=len(w)).mT
        return y.unflatten(2, (-1, size))

    q, k, v = (silu(projected(*part)) for part in zip("qkv", [layer.head_k_dim] * 2 + [layer.head_v_dim], strict=True))
    a, b = (projected(name, 1)[..., 0] for name in "ab")
    g, beta = reference.gated_delta_gates(a, b, weights["A_log"], weights["dt_bias"])
    o, _ = reference.gated_delta_rule(q, k, v, g, beta * (1 + layer.allow_neg_eigval), use_qk_l2norm_in_kernel=True)
    o = o * (o.square().mean(-1, keepdim=True) + layer.norm_eps).rsqrt() * weights["o_norm.weight"]
    if layer.use_gate:
        o = o * (torch.sigmoid if layer.output_gate_activation == "sigmoid" else silu)(projected("g", o.shape[3]))
    return linear(o.flatten(2), weights["o_proj.weight"])


def assert_same_function(layer, x, actual, expected, tolerance=2e-5):
    """Compare two results, and their gradients for x and every weight."""
    assert_near(actual, expected, tolerance)
    upstream = tokens(*actual.shape[:2], width=actual.shape[2])
    gradients = [torch.autograd.grad((y * upstream).sum(), [x, *layer.parameters()]) for y in (actual, expected)]
    for pair in zip(*gradients, strict=True):
        assert_near(*pair, 10 * tolerance if tolerance < 1e-3 else 3 * tolerance)


VARIANTS = {
    "usual": {},
    "bias": {"conv_bias": True, "conv_size": 2, "allow_neg_eigval": True, "output_gate_activation": "sigmoid"},
    "bare": {"use_gate": False, "use_short_conv": False, "norm_eps": 1e-3},
}
variants = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


@variants
def test_outputs_and_gradients(options):
    layer, x = make_layer(**options), tokens(2, 70).requires_grad_()
    assert_same_function(layer, x, layer(x), definition(layer, x))


def test_the_stored_format():
    """Every later release must load these names and shapes, and give them this meaning."""
    shapes = {"A_log": (4,), "dt_bias": (4,), "q_proj.weight": (32, 24), "k_proj.weight": (32, 24)}
    shapes |= {"v_proj.weight": (96, 24), "a_proj.weight": (4, 24), "b_proj.weight": (4, 24)}
    for name, channels in zip("qkv", (32, 32, 96), strict=True):
        shapes |= {f"{name}_conv1d.weight": (channels, 1, 4), f"{name}_conv1d.bias": (channels,)}
    shapes |= {"g_proj.weight": (96, 24), "o_norm.weight": (24,), "o_proj.weight": (24, 96)}
    layer = GatedDeltaNet(**SIZES, conv_bias=True)
    assert [(name, x.shape) for name, x in layer.state_dict().items()] == list(shapes.items())
    assert set(GatedDeltaNet(**SIZES).state_dict()) == {name for name in shapes if not name.endswith(".bias")}

    def wave(shape, phase):
        return (torch.arange(torch.Size(shape).numel(), dtype=FP64).square() + phase).sin().view(shape) / 2

    layer.double().load_state_dict({name: wave(shape, n) for n, (name, shape) in enumerate(shapes.items())})
    for function in (layer, partial(definition, layer)):
        y = function(wave((1, 9, 24), 0.5))
        assert y[0, -1, :3].tolist() == pytest.approx([-0.23448739, -1.45875779, -0.5527816], rel=1e-6)


@variants
@torch.no_grad()
def test_the_cache_continues_in_place(options):
    layer, x = make_layer(**options), tokens(2, 90)
    cache = layer.new_cache(2)
    addresses = [y.data_ptr() for y in (cache.state, *cache.conv_states)]
    pieces = [layer(piece, cache=cache) for piece in x.split([1, 2, 0, 69, 1, 1, 15, 1], dim=1)]
    assert_near(torch.cat(pieces, dim=1), definition(layer, x))
    assert [y.data_ptr() for y in (cache.state, *cache.conv_states)] == addresses


def test_gradients_flow_through_the_cache_until_it_is_detached():
    layer, x = make_layer(), tokens(2, 30).requires_grad_()
    cache = layer.new_cache(2)
    pieces = [layer(piece, cache=cache) for piece in x.split([20, 1, 9], dim=1)]
    assert_same_function(layer, x, torch.cat(pieces, dim=1), layer(x))
    for cut in (lambda cache: cache.detach(), torch.no_grad()(lambda cache: layer(x[:, :1], cache=cache))):
        cache = layer.new_cache(2)
        layer(x[:, :20], cache=cache)
        cut(cache)
        (gradient,) = torch.autograd.grad(layer(x[:, 20:], cache=cache).sum(), x)
        assert gradient[:, 20:].all()
        assert not gradient[:, :20].any()


@torch.no_grad()
def test_selecting_and_resetting_sequences():
    layer, x = make_layer(), tokens(3, 12)
    cache, beams = layer.new_cache(3), torch.tensor([2, 0, 2, 1], device=DEVICE)
    layer(x[:, :11], cache=cache)
    cache = cache.select(beams)
    cache.reset(1)
    expected = layer(x)[beams, 11:]
    expected[1] = layer(x[:1, 11:])[0]
    assert_near(layer(x[beams, 11:], cache=cache), expected)


def test_packed_sequences_match_themselves_alone():
    layer, x = make_layer(conv_bias=True), tokens(1, 80).requires_grad_()
    cu_seqlens = torch.tensor([0, 5, 5, 6, 76], device=DEVICE)
    alone = [layer(piece) for piece in x[:, :76].split([5, 1, 70], dim=1)]
    assert_same_function(layer, x, layer(x, cu_seqlens=cu_seqlens), pad(torch.cat(alone, dim=1), (0, 0, 0, 4)))
    with torch.no_grad():
        cache = layer.new_cache(4)
        layer(x, cache=cache, cu_seqlens=cu_seqlens - torch.tensor([0, 0, 0, 0, 1], device=DEVICE))
        assert_near(layer(x[:, 75:76].expand(4, 1, 24), cache=cache)[3], alone[2][0, -1:])


MASK = [[0, 0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0, 0], [1, 0, 0, 1, 1, 0, 1, 0, 1], [0] * 9]


def without_padding(layer, x, mask):
    y = torch.zeros_like(x)
    for row, keep in enumerate(mask.bool()):
        y[row, keep] = layer(x[row, keep][None])[0]
    return y


def test_masked_tokens_are_skipped_wherever_they_stand():
    layer, mask = make_layer(conv_bias=True), torch.tensor(MASK, device=DEVICE)
    x = tokens(4, 9).masked_fill(mask[..., None] == 0, torch.nan).requires_grad_()
    expected = without_padding(layer, x, mask)
    assert_same_function(layer, x, layer(x, mask), expected)
    with torch.no_grad():  # As in generation, the mask covers the earlier calls too.
        cache = layer.new_cache(4)
        pieces = [layer(x[:, a:b], mask[:, :b], cache) for a, b in ((0, 2), (2, 3), (3, 7), (7, 8), (8, 9))]
        assert_near(torch.cat(pieces, dim=1), expected)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (0, 1)])
def test_empty_inputs(shape):
    layer, x = make_layer(), tokens(*shape)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            assert layer(x, cache=layer.new_cache(shape[0])).shape == layer(x, x[..., 0]).shape == x.shape


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(autocast):
    layer, x = make_layer(head_dim=32), tokens(2, 70).bfloat16().float()
    layer = layer.bfloat16().float()
    expected, narrow = definition(layer, x), layer if autocast else copy.deepcopy(layer).bfloat16()
    with torch.autocast(DEVICE.type, BF16, enabled=autocast), torch.no_grad():
        cache = narrow.new_cache(2)
        y = torch.cat([narrow(piece, cache=cache) for piece in (x if autocast else x.bfloat16()).split(69, 1)], dim=1)
    assert (y.dtype, cache.state.dtype) == (BF16, torch.float32)
    assert_near(y, expected, 2e-2)


def test_compiled(compile_fully):
    layer, x, mask = make_layer(), tokens(4, 9).requires_grad_(), torch.tensor(MASK, device=DEVICE)
    compiled = compile_fully(layer)
    assert_same_function(layer, x, compiled(x, mask), layer(x, mask))
    with torch.no_grad():
        cache = layer.new_cache(4)
        layer(x[:, :7], cache=cache)
        assert_near(torch.cat([compiled(x[:, t : t + 1].clone(), cache=cache) for t in (7, 8)], dim=1), layer(x)[:, 7:])


def test_it_can_be_built_without_memory_and_filled_later():
    layer = GatedDeltaNet(**SIZES, device="meta", dtype=BF16).to_empty(device="cpu")
    layer.reset_parameters()
    rate, step = layer.A_log.float().exp(), torch.nn.functional.softplus(layer.dt_bias.float())
    assert ((rate > 0) & (rate < 16.2) & (step > 9e-4) & (step < 0.11)).all()
    assert {x.dtype for x in layer.parameters()} == {BF16}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_v_heads": 3}, "multiple of num_heads = 2, got 3"),
        ({"expand_v": 1.3}, r"head_dim \* expand_v"),
        ({"conv_size": 0}, "conv_size must be a positive integer"),
        ({"output_gate_activation": "relu"}, "output_gate_activation"),
        ({"backend": "cuda"}, "backend"),
    ],
)
def test_bad_sizes(options, message):
    with pytest.raises(ValueError, match=message):
        make_layer(**options)


@torch.no_grad()
def test_bad_calls_leave_the_cache_alone():
    layer, x = make_layer(), tokens(2, 1)
    cache, ones = layer.new_cache(2), partial(torch.ones, device=DEVICE, dtype=torch.long)
    for arguments, message in [
        ({"hidden_states": x[0]}, "hidden_states must have shape"),
        ({"hidden_states": x[..., :5]}, r"hidden_states .* = \[2, 1, 24\]"),
        ({"hidden_states": x[:1]}, r"cache.state .* = \[1, 4, 24, 16\]"),
        ({"attention_mask": ones(2, 1, 1)}, "attention_mask must have shape"),
        ({"attention_mask": ones(2, 1), "cu_seqlens": ones(3)}, "only one"),
        ({"cu_seqlens": ones(3)}, "B = 1"),
        ({"cache": {}}, "new_cache"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(**{"hidden_states": x, "cache": cache} | arguments)
    assert not any(y.any() for y in (cache.state, *cache.conv_states))


@pytest.mark.gpu
def test_a_model_sized_layer_in_training():
    layer = make_layer(hidden_size=512, head_dim=128, expand_v=1).bfloat16()
    x = tokens(2, 300, width=512).bfloat16().requires_grad_()
    assert_same_function(layer, x, layer(x), definition(layer, x), 2e-2)


@pytest.mark.gpu
@torch.no_grad()
def test_a_masked_step_replays_in_a_cuda_graph():
    layer, x, mask = make_layer(), tokens(4, 9), torch.tensor(MASK, device=DEVICE)
    cache, graph, token, keep = layer.new_cache(4), torch.cuda.CUDAGraph(), x[:, :1].clone(), mask[:, :1].clone()
    layer(token, keep, layer.new_cache(4))
    with torch.cuda.graph(graph):
        y = layer(token, keep, cache)
    steps = []
    for t in range(9):
        token.copy_(x[:, t : t + 1])
        keep.copy_(mask[:, t : t + 1])
        graph.replay()
        steps.append(y.clone())
    assert_near(torch.cat(steps, dim=1), without_padding(layer, x, mask))
