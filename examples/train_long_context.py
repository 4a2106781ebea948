"""Train a small language model on packed documents whose tokens are sharded over the ranks, with FSDP2.

    torchrun --standalone --nproc-per-node 2 examples/train_long_context.py

It learns the bytes of the reference manual that ships with Python. With a GPU for each rank it uses them, and otherwise
the CPU. The losses do not depend on the number of ranks.
"""

import argparse
import math
import os
from itertools import accumulate
from pydoc_data.topics import topics
from random import Random

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from deltaflux.nn import GatedDeltaNet


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.mixers = nn.ModuleList(GatedDeltaNet(width, 1, head_dim=64, num_heads=width // 64) for _ in range(layers))

    def forward(self, tokens: Tensor, targets: Tensor, cu_seqlens: Tensor, mesh: DeviceMesh) -> Tensor:
        """The sum of the losses of this rank's tokens."""
        x = self.embedding(tokens)
        for mixer in self.mixers:
            x = x + mixer(nn.functional.rms_norm(x, x.shape[-1:]), cu_seqlens=cu_seqlens, group=mesh)
        return nn.functional.cross_entropy(self.head(x)[0], targets[0], reduction="sum")


def pack(random: Random, tokens: int) -> tuple[Tensor, Tensor]:
    """Bytes and the bytes that follow them, [2, 1, tokens], and the offsets of their documents."""
    documents: list[bytes] = []
    while sum(len(x) - 1 for x in documents) < tokens:
        documents.append(random.choice([*topics.values()]).encode())
    rows = [list(b"".join(x[part] for x in documents)[:tokens]) for part in (slice(-1), slice(1, None))]
    return torch.tensor(rows)[:, None], torch.tensor([0, *accumulate(len(x) - 1 for x in documents)]).clamp(max=tokens)


def train(mesh: DeviceMesh, tokens: int, steps: int) -> list[float]:
    """The loss at each step, in bits a byte."""
    torch.manual_seed(0)
    random, model, rank, losses = Random(0), LanguageModel(width=128, layers=2), mesh.get_local_rank(), []
    for module in (*model.mixers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    for step in range(steps):
        batch, cu_seqlens = pack(random, tokens)  # The same on every rank. The offsets stay on the host.
        own = batch.tensor_split(mesh.size(), dim=2)[rank].to(mesh.device_type)
        with torch.autocast(mesh.device_type, torch.bfloat16, enabled=own.is_cuda):
            loss = model(own[0], own[1], cu_seqlens, mesh) / tokens
        (loss * mesh.size()).backward()  # The ranks' gradients add up, but FSDP2 takes their mean.
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total, group=mesh.get_group())
        losses.append(total.item() / math.log(2))
        if rank == 0:
            print(f"step {step + 1}: {losses[-1]:.3f} bits a byte; documents end at {cu_seqlens[1:].tolist()}")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192, help="in a step, over all ranks (default 8192)")
    parser.add_argument("--steps", type=int, default=30, help="of training (default 30)")
    options = parser.parse_args()
    if min(options.tokens, options.steps) < 1:
        parser.error("--tokens and --steps must be positive")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as --help shows")
    gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
    train(DeviceMesh.from_group(dist.group.WORLD, "cuda" if gpus else "cpu"), options.tokens, options.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
