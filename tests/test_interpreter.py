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
