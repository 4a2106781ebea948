"""Train a small Gated DeltaNet language model on the bytes of a text, plot its loss, and generate from it.

Needs deltaflux with its `plot` extra. Without a file, it learns from the reference manual that ships with Python.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.progress import Progress
from torch import Tensor, nn

from deltaflux.nn import GatedDeltaNet, GatedDeltaNetCache

BYTES, HEAD_SIZE = 256, 64


class Block(nn.Module):
    def __init__(self, width: int, backend: str | None) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.mixer = GatedDeltaNet(width, expand_v=1, head_dim=HEAD_SIZE, num_heads=width // HEAD_SIZE, backend=backend)
        self.mlp = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x: Tensor, cache: GatedDeltaNetCache | None) -> Tensor:
        x = x + self.mixer(self.norm(x), cache=cache)
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int, backend: str | None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        self.blocks = nn.ModuleList(Block(width, backend) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, BYTES))

    def forward(self, tokens: Tensor, caches: Sequence[GatedDeltaNetCache] | None = None) -> Tensor:
        x = self.embedding(tokens)
        for n, block in enumerate(self.blocks):
            x = block(x, caches[n] if caches else None)
        return self.head(x)


def train(model: LanguageModel, text: Tensor, options: argparse.Namespace) -> list[float]:
    """The loss at each step, in bits a byte. Each batch is a few windows from random places in the text."""
    decayed, others = ([x for x in model.parameters() if (x.dim() > 1) == matrix] for matrix in (True, False))
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0}], lr=3e-3)
    steps = options.steps
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(15 * (n + 1) / steps, 1, 2 - 2 * n / steps))
    windows, losses = text.unfold(0, options.length + 1, 1), []
    with Progress() as progress:
        task = progress.add_task("training", total=steps)
        for _ in range(steps):
            batch = windows[torch.randint(len(windows), (options.batch,))].to(options.device, torch.long)
            with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
                loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            losses.append(loss.item() / math.log(2))
            progress.update(task, advance=1, description=f"training: {losses[-1]:.2f} bits a byte")
    return losses


@torch.no_grad()
def generate(model: LanguageModel, prompt: bytes, count: int, device: str) -> str:
    """The prompt is read in one call. Each further byte is one step on the caches, which do not grow."""
    caches = [block.mixer.new_cache(1) for block in model.blocks]
    pieces = [torch.tensor([list(prompt)], device=device)]
    for _ in range(count):
        logits = model(pieces[-1], caches)[:, -1]
        pieces.append(torch.multinomial((logits / 0.7).softmax(-1), 1))
    return bytes(torch.cat(pieces, dim=1)[0].tolist()).decode(errors="replace")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return int(text)


def parse(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, bytes]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="the file to learn from")
    parser.add_argument("--steps", type=positive, default=300, help="of training")
    parser.add_argument("--batch", type=positive, default=8, help="windows in a step")
    parser.add_argument("--length", type=positive, default=256, help="bytes in a window")
    parser.add_argument("--heads", type=positive, default=2, help=f"the model is {HEAD_SIZE} times as wide")
    parser.add_argument("--layers", type=positive, default=2, help="of Gated DeltaNet")
    parser.add_argument("--prompt", default="The ", help="what the generated text starts with")
    parser.add_argument("--generate", type=positive, default=400, help="bytes to generate")
    parser.add_argument("--plot", type=Path, default=Path("loss.png"), help="where to draw the loss")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="for PyTorch")
    parser.add_argument("--backend", choices=["triton", "cpu", "torch"], help="None picks the fastest")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the windows and the sampling")
    options = parser.parse_args(arguments)
    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) <= options.length:
        parser.error(f"the text must be longer than --length {options.length}, got {len(text)} bytes")
    if not options.prompt:
        parser.error("--prompt must not be empty")
    if not options.plot.parent.is_dir():
        parser.error(f"the folder {options.plot.parent} does not exist")
    return options, text


def main(arguments: Sequence[str] | None = None) -> list[float]:
    options, text = parse(arguments)
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("The plot needs matplotlib: pip install matplotlib")
    torch.manual_seed(options.seed)
    model = LanguageModel(options.heads * HEAD_SIZE, options.layers, options.backend).to(options.device)
    print(f"{sum(x.numel() for x in model.parameters()):,} parameters, {len(text):,} bytes of text, {options.device}")
    losses = train(model, torch.frombuffer(bytearray(text), dtype=torch.uint8), options)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses)
    axes.set(title="Training loss of a Gated DeltaNet language model", xlabel="Step", ylabel="Bits a byte")
    axes.grid(alpha=0.3)
    figure.savefig(options.plot, dpi=120)
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f} bits a byte. The curve is in {options.plot}.\n")
    print(generate(model, options.prompt.encode(), options.generate, options.device))
    return losses


if __name__ == "__main__":
    main()
