"""saddlebench against each peer's fastest variant."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Final

import numpy as np

from saddlebench.engines.random_streams import Floats

from . import benchopt_baseline, jax_baseline, numba_scalar_baseline, numba_simd_baseline, numpy_baseline
from .timing import TIME_BUDGET_SECONDS, time_round_robin
from .workloads import Workload, saddlebench

PEERS: dict[str, Sequence[Callable[[Workload], Floats]]] = {
    "numba": [*numba_simd_baseline.VARIANTS, *numba_scalar_baseline.VARIANTS],
    "JAX": jax_baseline.VARIANTS,
    "numpy": numpy_baseline.VARIANTS,
    "benchopt": benchopt_baseline.VARIANTS,
}
FEDERATIONS: Final = ("gossip", "Byzantine", "cross-device")
COMPARISONS: dict[Workload, Sequence[str]] = {
    Workload(seeds=16, steps=5_000, settings=64): ("numba", "JAX", "numpy", "benchopt"),
    Workload(seeds=256, steps=20_000): ("numba", "JAX", "numpy", "benchopt"),
    Workload(seeds=256, steps=20_000, local_steps=1): ("numba", "JAX", "numpy"),
    Workload(seeds=1, steps=2_000_000): ("numba", "JAX", "benchopt"),
    Workload(seeds=16, steps=5_000, n=100): ("JAX", "numpy"),
    Workload(seeds=16, steps=500, n=1_000): ("JAX", "numpy"),
    **{Workload(seeds=16, steps=20_000, local_steps=5, workers=16, federation=name): ("JAX",) for name in FEDERATIONS},
}


def require_same_results() -> None:
    """JAX draws other noise and buckets than saddlebench, so it is compared without them."""
    noisy = Workload(seeds=4, steps=200, settings=2)
    checks = [(name, replace(noisy, sigma=0.0) if name == "JAX" else noisy) for name in PEERS]
    for federation in FEDERATIONS:
        checks.append(("JAX", Workload(4, 200, workers=16, sigma=0.0, federation=federation, bucket_size=1)))
    for name, workload in checks:
        expected, _ = saddlebench(workload), workload.instances
        for variant in PEERS[name]:
            np.testing.assert_allclose(variant(workload), expected, rtol=1e-9, err_msg=f"{name}: {workload}")


def generate_table_rows() -> Iterator[list[str]]:
    require_same_results()
    yield ["work", "saddlebench", *PEERS]
    for workload, names in COMPARISONS.items():
        _ = workload.instances
        variants = [saddlebench, *(variant for name in names for variant in PEERS[name])]
        times = time_round_robin({variant: partial(variant, workload) for variant in variants}, TIME_BUDGET_SECONDS)
        ours, theirs = times[saddlebench], {name: min(times[v] for v in PEERS[name]) for name in names}
        cells = [f"{theirs[name]:.3g} s, {theirs[name] / ours:.1f}x" if name in theirs else "" for name in PEERS]
        yield [str(workload), f"{ours:.2f} s", *cells]
