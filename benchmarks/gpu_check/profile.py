"""Where a device's time goes, by kernel, from JAX's profiler."""

import re
import tempfile
from collections import Counter
from pathlib import Path

import jax

_SHOWN = 8


def report_on(report, work, function, repeats):
    """Called after the work's own report, so that a profiler that fails loses no timing."""
    if runs := kernel_runs(function):
        report(work, None, profile=by_kernel(runs, repeats))


def kernel_runs(function):
    """Each kernel that the function ran, in order: its name, its start and its duration in nanoseconds."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(function())
        planes = list(jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes)
    streams = [line for plane in planes for line in plane.lines if line.name.startswith("Stream")]
    events = [event for line in streams for event in line.events]
    if not events:  # a CPU's kernels are among the host's events
        of_host = (event for plane in planes for line in plane.lines for event in line.events)
        events = [event for event in of_host if "hlo_op" in dict(event.stats)]
    return sorted(((event.name, event.start_ns, event.duration_ns) for event in events), key=lambda run: run[1])


def by_kernel(runs, repeats):
    """Rows of a kind of kernel, its calls and its milliseconds, for one of `repeats` passes or steps.

    A kernel may start while the one before it ends. That time counts once, for the earlier of the two.
    """
    calls, nanoseconds, busy_until = Counter(), Counter(), runs[0][1]
    for name, start, duration in runs:
        calls[kind := _kind(name)] += 1
        nanoseconds["(idle)"] += max(start - busy_until, 0)
        nanoseconds[kind] += max(start + duration - max(start, busy_until), 0)
        busy_until = max(busy_until, start + duration)
    kinds = [kind for kind, _ in nanoseconds.most_common()]
    groups = {kind: [kind] for kind in kinds[:_SHOWN]} | {"(others)": kinds[_SHOWN:]}
    return [
        [name, sum(map(calls.get, own, [0] * len(own))) / repeats, sum(map(nanoseconds.get, own)) / repeats / 1e6]
        for name, own in groups.items()
    ]


def _kind(name):
    """cuBLAS names a kernel for its tile sizes, and XLA numbers its own."""
    if re.search("nvjet|xmma|cublas|cutlass|gemv", name):
        return "cuBLAS"
    return re.sub(r"([._]+\d+)+$", "", name)[:40]
