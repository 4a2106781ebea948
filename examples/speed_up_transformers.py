"""Time a transformers model before and after the two lines that put it on deltaflux.

Needs transformers. Without a model's name, it builds four layers of a small Qwen3.5 with random weights.
"""

import argparse
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

STEPS = 16


def load(name: str | None, dtype: torch.dtype) -> torch.nn.Module:
    if name:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    sizes = {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    return AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**sizes, **heads), dtype=dtype)


def milliseconds(call: Callable[[], Tensor]) -> float:
    """The best of three calls, of which the first may compile kernels."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call().cpu()  # Waits for a GPU.
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


@torch.no_grad()
def measure(model: torch.nn.Module, prompt: Tensor) -> tuple[list[Tensor], dict[str, float]]:
    """The logits after the prompt and the generated tokens, and the time that each takes."""
    length = {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
    calls = {
        f"read {prompt.shape[1]:,} tokens": lambda: model(prompt, logits_to_keep=1).logits.float(),
        f"generate {STEPS} tokens": lambda: model.generate(prompt[:, :8], do_sample=False, **length)[:, -STEPS:],
    }
    return [call() for call in calls.values()], {name: milliseconds(call) for name, call in calls.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a name on the hub, such as Qwen/Qwen3.5-0.8B, or a folder")
    parser.add_argument("--tokens", type=int, default=1024, help="length of the prompt (default: 1024)")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error(f"--tokens must be positive, got {options.tokens}")
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    torch.manual_seed(0)
    model = load(options.model, dtype).to(device).eval()
    prompt = torch.randint(model.get_input_embeddings().num_embeddings, (1, options.tokens), device=device)
    (expected, expected_tokens), before = measure(model, prompt)

    # These are the two lines.
    from deltaflux.integrations.transformers import patch

    patch()

    (logits, tokens), after = measure(model, prompt)
    print(f"{type(model).__name__} on {device}, {dtype}")
    for name in before:
        print(f"{name:<22}{before[name]:9.1f} ms -> {after[name]:9.1f} ms   {before[name] / after[name]:.2f}x")
    difference, same = (logits - expected).norm() / expected.norm(), (tokens == expected_tokens).sum()
    print(f"The logits differ by {difference:.1e} of their norm, and {same} of {STEPS} generated tokens are the same.")


if __name__ == "__main__":
    main()
