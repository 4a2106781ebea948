import pytest
import torch

from cases import DEVICE

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _repeated_product(x, out, repeats):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    narrow, total = tl.load(x + index).to(tl.bfloat16), tl.zeros([16, 16], tl.float32)
    for _ in range(repeats):
        total += tl.dot(narrow, narrow)
    tl.store(out + index, total)


def test_bfloat16_rounds_to_nearest_and_multiplies_exactly():
    x = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    out = torch.empty_like(x)
    _repeated_product[(1,)](x, out, 3)
    rounded = x.bfloat16().double()
    torch.testing.assert_close(out.double(), 3 * rounded @ rounded, rtol=0, atol=1e-4)


@triton.jit
def _look_alikes(x, out):
    """Each pair of calls has arguments of the same types, or constants that Python holds to be equal."""
    index = 4 * tl.program_id(0) + tl.arange(0, 4)
    a, b = tl.load(x + index), tl.load(x + 8 + index)
    tl.store(out + index, a * a + a * b)
    tl.store(out + 8 + index, (index + 1) * 2 + (index + 2**24) * 2.0)
    tl.store(out + 16 + index, tl.sum(a[:, None] * b[None, :], 1) - tl.sum(a[None, :] * b[:, None], 1))


def test_a_recorded_call_follows_its_arguments():
    index, out = torch.arange(8, device=DEVICE), torch.empty(3, 8, device=DEVICE)
    for seed in range(2):
        a, b = x = torch.randint(-99, 99, (2, 2, 4), generator=torch.Generator().manual_seed(seed)).to(out)
        _look_alikes[(2,)](x, out)
        outer = a * b.sum(1, keepdim=True) - b * a.sum(1, keepdim=True)
        expected = [(a * a + a * b).flatten(), (index + 1) * 2 + (index + 2**24) * 2.0, outer.flatten()]
        assert out.equal(torch.stack(expected))
