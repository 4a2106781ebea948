"""Time a call, in microseconds, and measure its memory."""

import statistics
import time
from collections.abc import Callable

import torch

Call = Callable[[], object]

_REPLAYS = 25
_FLUSH_BYTES = 2**27
_EAGER_SECONDS = 0.05


def device_time(call: Call) -> float:
    """The median of 25 CUDA-graph replays, with L2 flushed before each."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    time.sleep(0.2)  # Capturing frees cached memory, and for a moment after that the GPU times slow.
    events = [
        (torch.Event("cuda", enable_timing=True), torch.Event("cuda", enable_timing=True)) for _ in range(_REPLAYS)
    ]
    for start, end in events:
        flush.zero_().max()  # Reading after writing leaves no dirty lines for the timed call to evict.
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in events)


def eager_time(call: Call, device: torch.device) -> float:
    """Wall clock per call in a back-to-back loop of about 50 ms: the median of five loops."""

    def loop(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    loop(1)
    calls = max(1, int(_EAGER_SECONDS / loop(2)))
    return 1e6 * statistics.median(loop(calls) for _ in range(5))


def memory(call: Call) -> tuple[int, int]:
    """The most GPU memory that a call holds, in bytes: with its results, and beyond them."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = call()
    peak, after = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    del results
    return peak - before, peak - after
