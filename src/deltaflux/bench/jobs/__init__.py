"""The benchmark's jobs. Each module of this package has those of one operation, in a dictionary named JOBS."""

import importlib
import pkgutil

from deltaflux.bench.job import Job

JOBS: dict[str, Job] = {
    name: job
    for module in pkgutil.iter_modules(__path__)
    for name, job in importlib.import_module(f"{__name__}.{module.name}").JOBS.items()
}
