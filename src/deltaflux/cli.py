"""The `deltaflux` command."""

import argparse
import importlib.util
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

import deltaflux
from deltaflux.bench import report, runner, timing
from deltaflux.bench.accuracy import TOLERANCE, result_error
from deltaflux.bench.inputs import Shape, make_inputs
from deltaflux.bench.jobs import JOBS
from deltaflux.bench.peers import PACKAGES
from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.dispatch import why_unusable

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def _best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _usual_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def _info(options: argparse.Namespace) -> int:
    device = _best_device()
    for name, value in runner.environment(device).items():
        print(f"{name:<11}{value}")
    print("\nBack ends, fastest first:")
    for name in backends.LIMITS:
        reason = why_unusable(name, device)
        print(f"  {name:<9}{'usable' if reason is None else f'not usable: {reason}'}")
    return 0


def _demo(options: argparse.Namespace) -> int:
    device = _best_device()
    dtype, shape = _usual_dtype(device), Shape(16, 32, (options.tokens,))
    print(f"Qwen3.5-sized prefill: {options.tokens:,} tokens, 16 key and 32 value heads of size 128, {dtype}")
    print(f"device    {runner.device_name(device)}")
    inputs = make_inputs(shape, "raw", dtype, device)
    print(f"back end  {backends.choose(Problem(**inputs))}", flush=True)
    call = partial(deltaflux.chunk_gated_delta_rule, **inputs)
    error = result_error(call(), deltaflux.reference.gated_delta_rule(**inputs))
    print(f"error     {error:.1e} against the float64 recurrence (worst head; the limit is {TOLERANCE[dtype]:.0e})")
    time = timing.eager_time(call, device)
    print(f"speed     {time:,.0f} µs a call, {1e6 * options.tokens / time:,.0f} tokens a second")
    return 0 if error <= TOLERANCE[dtype] else 1


def _bench(options: argparse.Namespace) -> int:
    device = _best_device()
    if unknown := set(options.jobs) - set(JOBS):
        raise ValueError(f"the jobs are {', '.join(JOBS)}, got {', '.join(sorted(unknown))}")
    known = [(job, name) for job in options.jobs or JOBS for name in JOBS[job].problems(device.type == "cuda")]
    problems = [(job, name) for job, name in known if options.only in name]
    if not known:
        raise ValueError(f"these jobs have no problems for {runner.device_name(device)}: {', '.join(options.jobs)}")
    if not problems:
        raise ValueError(f"--only {options.only!r} matches none of: {', '.join(name for _, name in known)}")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib, which the `plot` extra installs")
    installed = runner.installed_peers(device)
    peers = installed if options.peers is None else options.peers
    if missing := set(peers) - set(installed):
        raise ValueError(f"these peers are not installed, or not timed on this device: {', '.join(sorted(missing))}")

    jobs: dict[str, list[runner.Measurement]] = {}
    # A refresh thread would take the interpreter from the calls being timed.
    for job, name in track(problems, "bench", auto_refresh=False, console=Console(stderr=True)):
        dtype = _DTYPES[options.dtype] if options.dtype else JOBS[job].dtype or _usual_dtype(device)
        jobs.setdefault(job, []).extend(runner.measure(job, name, dtype, device, options.backends, peers))
    rows = [row for job_rows in jobs.values() for row in job_rows]

    environment, console = runner.environment(device, peers), Console(markup=False, highlight=False)
    console.print(", ".join(f"{name} {value}" for name, value in environment.items()))
    for job_rows in jobs.values():
        console.print(*report.tables(job_rows))
    for line in dict.fromkeys(f"{row.library} gave no time: {row.failure}" for row in rows if row.failure):
        console.print(line)
    if options.json:
        report.write_json(options.json, environment, rows)
    if options.plot:
        report.write_plot(options.plot, environment["device"], list(jobs.values()))
    return int(any(row.failure for row in rows if row.library.startswith(runner.OURS)))


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return int(text)


def _output_file(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {Path(text).parent} does not exist")
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="deltaflux", description=deltaflux.__doc__)
    parser.add_argument("--version", action="version", version=deltaflux.__version__)
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    commands.add_parser("info", help="say which back ends are usable, and why the others are not").set_defaults(
        run=_info
    )

    demo = commands.add_parser("demo", help="run a Qwen3.5-sized prefill, and print its back end, error and speed")
    demo.add_argument("--tokens", type=_positive, default=2048, help="length of the prompt (default: 2048)")
    demo.set_defaults(run=_demo)

    bench = commands.add_parser("bench", help="check results, then time deltaflux beside the installed peers")
    bench.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)} (default: all)")
    bench.add_argument("--only", default="", metavar="TEXT", help='problems whose name holds this, such as "1x256"')
    bench.add_argument("--dtype", choices=_DTYPES, help="default: the job's own, or bfloat16 (GPU) or float32 (CPU)")
    bench.add_argument(
        "--backends",
        nargs="+",
        choices=["auto", "compiled", *backends.LIMITS],
        default=["auto"],
        help="ours to time; compiled is auto under torch.compile (default: auto)",
    )
    bench.add_argument("--peers", nargs="*", choices=PACKAGES, help="default: all that are installed")
    bench.add_argument("--json", type=_output_file, metavar="FILE", help="also write every measurement as JSON")
    bench.add_argument("--plot", type=_output_file, metavar="FILE", help="also draw the times, as PNG, SVG or PDF")
    bench.set_defaults(run=_bench)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except ValueError as error:
        parser.error(str(error))
