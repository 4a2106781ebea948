"""A small continuous-batching engine around one layer: a convolution, and then the rule."""

import random
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from pool_cases import flags, index, paged

import deltaflux as df
from cases import DEVICE, KEYS, VALUES
from deltaflux import Checkpoints, DecodeCache, Drafts, Slots

KEY_HEADS, HEADS, WIDTH = (2, 4, 4) if DEVICE.type == "cuda" else (1, 1, 4)
SIZES = (KEY_HEADS * KEYS, KEY_HEADS * KEYS, HEADS * VALUES)
CHANNELS, VOCABULARY = sum(SIZES), 50
ROWS, DRAFTS, PREFIXES = 3, 3, 8  # The batch's rows, a step's most tokens, and the prefix cache's slots.


@dataclass
class Request:
    tokens: list[int]  # The prompt, and then what the model goes on to say.
    prompt: int
    arrival: int
    rng: random.Random  # For its drafts, which so do not depend on the other requests.
    done: int = 0
    slot: int = 0
    source: int | None = None  # The slot of a cached prefix, until it is read.
    outputs: dict = field(default_factory=dict)  # By position.


class Layer:
    def __init__(self, dtype):
        generator = torch.Generator().manual_seed(0)
        self.table = torch.randn(VOCABULARY + 1, CHANNELS + 2 * HEADS, generator=generator).to(DEVICE, dtype)
        self.table[-1] = torch.nan  # The token of padding.
        self.weight = torch.randn(CHANNELS, WIDTH, generator=generator).to(DEVICE, dtype)
        self.options = dict.fromkeys(
            ["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True
        )
        self.options |= {"A_log": torch.linspace(-6, -4, HEADS, device=DEVICE), "state_v_first": True}

    def embed(self, tokens):
        """x, a and b, as slices of one buffer."""
        return self.table[tokens][None].split((CHANNELS, HEADS, HEADS), dim=-1)

    def heads(self, y):
        return [
            x.unflatten(2, (count, -1))
            for x, count in zip(y.split(SIZES, 2), (KEY_HEADS, KEY_HEADS, HEADS), strict=True)
        ]

    def exact(self, tokens):
        x, a, b = self.embed(torch.tensor(tokens))
        y = df.reference.causal_conv1d(x, self.weight, activation="silu")[0].to(x.dtype)
        return df.reference.gated_delta_rule(*self.heads(y), a, b, **self.options)[0][0]


class Engine:
    """Slot 0 is padding. Then come the requests' slots, those of the prefixes, and those of the drafts' steps."""

    def __init__(self, layer, deferred, backend, invariant):
        self.layer, self.invariant, self.backend = layer, invariant, None if backend == "hopper" else backend
        self.options = layer.options | {"batch_invariant": invariant, "backend": self.backend}
        first_step, dtype = 1 + ROWS + PREFIXES, layer.table.dtype
        self.pool = paged(first_step + ROWS * DRAFTS, (HEADS, VALUES, KEYS))[1].fill_(torch.nan)
        self.conv_pool = paged(len(self.pool), (WIDTH - 1, CHANNELS), dtype)[1].fill_(torch.nan).mT
        self.cache = DecodeCache(self.pool, KEY_HEADS, dtype, drafts=DRAFTS, state_v_first=True) if deferred else None
        self.free, self.prefixes, self.events = [*range(1, 1 + ROWS)], {}, set()
        # A decode step's tensors never move.
        self.tokens, self.offsets = index([VOCABULARY] * ROWS * DRAFTS), index([0] * (ROWS + 1)).contiguous()
        self.slots, self.accepted = Slots(index([0] * ROWS), padding=0), index([0] * ROWS).contiguous()
        self.steps = Drafts(slots=torch.arange(first_step, len(self.pool), device=DEVICE).view(ROWS, DRAFTS))
        self.drafts, self.graph = Drafts() if deferred else self.steps, None

    def warmup(self):
        slots = Slots(self.slots.read, index([0] * ROWS), flags(*[0] * ROWS), 0)
        df.warmup(
            self.cache or self.pool,
            KEY_HEADS,
            self.layer.table.dtype,
            state_indices=slots,
            cu_seqlens=self.offsets,
            checkpoints=Checkpoints(self.pool, self.accepted, self.accepted),
            drafts=self.drafts,
            conv_state=self.conv_pool,
            conv_weight=self.layer.weight,
            conv_drafts=self.steps,
            **self.options,
        )

    def convolve(self, tokens, **arguments):
        x, a, b = self.layer.embed(tokens)
        options = {"activation": "silu", "backend": self.backend}
        y = df.causal_conv1d_update(x, self.conv_pool, self.layer.weight, **options, **arguments)
        return x, (*self.layer.heads(y), a, b)

    def admit(self, request):
        request.slot = self.free.pop()
        for end in range(64, request.prompt, 64):
            if tuple(request.tokens[:end]) in self.prefixes:
                request.done, request.source = end, self.prefixes[tuple(request.tokens[:end])]
                self.events.add("prefix reused")

    def release(self, request):
        pool = self.cache.flush(index([request.slot]), backend=self.backend) if self.cache else self.pool
        pool[request.slot] = self.conv_pool[request.slot] = torch.nan
        self.free.append(request.slot)

    def prefill(self, requests, rng):
        """A piece of each prompt, and a row of padding. Each piece's last multiple of 64 joins the prefix cache."""
        rows = []
        for r in requests:
            size = min(r.prompt - r.done, 64 * rng.randint(1, 2) if self.invariant else rng.choice([64, 77, 129]))
            stop = size // 64 * 64 if r.done % 64 == 0 and len(self.prefixes) < PREFIXES else 0
            prefix = tuple(r.tokens[: r.done + stop])
            stop = 0 if prefix in self.prefixes else stop
            kept = self.prefixes.setdefault(prefix, 1 + ROWS + len(self.prefixes)) if stop else -1
            rows.append((r, r.tokens[r.done : r.done + size], r.source or r.slot, r.slot, r.done == 0, stop, kept))
        rows.insert(rng.randint(0, len(rows)), (None, [VOCABULARY] * 2, 0, 0, False, 0, -1))
        owners, pieces, read, write, fresh, stops, kept = zip(*rows, strict=True)
        offsets = [0, *accumulate(map(len, pieces))]
        batch = {"state_indices": Slots(index(read), index(write), flags(*fresh), 0), "cu_seqlens": index(offsets)}
        x, inputs = self.convolve(index([token for piece in pieces for token in piece]), **batch)
        pool = self.cache or self.pool
        checkpoints = Checkpoints(pool, index(stops), index(kept))
        o = df.prefill_gated_delta_rule(*inputs, pool, checkpoints=checkpoints, **batch, **self.options)
        for r, piece, start, stop, slot in zip(owners, pieces, offsets, stops, kept, strict=False):
            if stop:
                self.conv_pool[slot] = x[0, start + stop - (WIDTH - 1) : start + stop].T
            if r is None:
                assert not o[0, start : start + len(piece)].any()
            else:
                self.events |= {"prompt continued"} if r.done and not r.source else set()
                r.source = None
                self.advance(r, o[0, start : start + len(piece)])

    def verify_and_commit(self):
        batch = {"state_indices": self.slots, "cu_seqlens": self.offsets}
        _, inputs = self.convolve(self.tokens, drafts=self.steps, **batch)
        o = df.decode_gated_delta_rule(*inputs, self.cache or self.pool, drafts=self.drafts, **batch, **self.options)
        for pool in (self.conv_pool,) if self.cache else (self.conv_pool, self.pool):
            df.commit_drafts(pool, self.accepted, self.steps, state_indices=self.slots, backend=self.backend)
        if self.cache:
            self.cache.commit(self.accepted, self.slots, backend=self.backend)
        return o

    def capture(self):
        """While every row is padding."""
        self.verify_and_commit()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = self.verify_and_commit()

    def decode(self, requests, rng):
        """Each request drafts a few tokens, of which the first few are right. Padding fills the batch."""
        rows = [(None, [VOCABULARY] * rng.randint(0, 1), 0) for _ in range(ROWS - len(requests))]
        for r in requests:
            true = r.tokens[r.done : r.done + r.rng.randint(1, DRAFTS)]
            right = r.rng.randint(0, len(true))
            self.events |= {"all rejected"} if right == 0 else {"some rejected"} if right < len(true) else set()
            rows.append((r, true[:right] + [(token + 1) % VOCABULARY for token in true[right:]], right))
        rng.shuffle(rows)
        owners, pieces, accepted = zip(*rows, strict=True)
        offsets, tokens = [0, *accumulate(map(len, pieces))], [token for piece in pieces for token in piece]
        tokens += [VOCABULARY] * (len(self.tokens) - len(tokens))
        values = (tokens, offsets, [r.slot if r else 0 for r in owners], accepted)
        for x, new in zip((self.tokens, self.offsets, self.slots.read, self.accepted), values, strict=True):
            x.copy_(torch.tensor(new))
        o = self.graph.replay() or self.output.clone() if self.graph else self.verify_and_commit()
        assert not o[0, self.tokens == VOCABULARY].any()
        for r, start, count in zip(owners, offsets, accepted, strict=False):
            if r is not None:
                self.advance(r, o[0, start : start + count])

    def advance(self, request, outputs):
        request.outputs |= dict(enumerate(outputs, request.done))
        request.done += len(outputs)

    def serve(self, requests, seed):
        rng, waiting, running, step = random.Random(seed), sorted(requests, key=lambda r: r.arrival), [], 0
        while waiting or running:
            while waiting and self.free and waiting[0].arrival <= step:
                running.append(waiting.pop(0))
                self.admit(running[-1])
            reading, speaking = [r for r in running if r.done < r.prompt], [r for r in running if r.done >= r.prompt]
            for function, group in ((self.prefill, reading), (self.decode, speaking)):
                if group:
                    function(group, rng)
            for r in [r for r in running if r.done == len(r.tokens)]:
                self.release(r)
                running.remove(r)
            step += 1
