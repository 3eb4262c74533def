"""One communication round in JAX. Messages have the axes (seeds, settings, workers, coordinates)."""

from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp

from .workloads import BYZANTINE_COUNT, Workload

_WEISZFELD_ITERATIONS = 8


def mix_on_ring(values: Any, axis: int) -> Any:
    return (jnp.roll(values, 1, axis) + values + jnp.roll(values, -1, axis)) / 3


def aggregate_under_attack(workload: Workload, messages: Any, key: Any) -> Any:
    """The geometric median of random buckets, under the ALIE attack."""
    honest = messages[:, :, : workload.honest_workers]
    supporter_count = workload.workers // 2 + 1 - BYZANTINE_COUNT
    quantile = max(1.0, NormalDist().inv_cdf(1 - supporter_count / workload.honest_workers))
    attack = honest.mean(2, keepdims=True) - quantile * honest.std(2, ddof=1, keepdims=True)
    messages = jnp.concatenate([honest, *[attack] * BYZANTINE_COUNT], 2)
    if workload.bucket_size > 1:
        order = jax.random.uniform(key, (len(messages), 1, workload.workers, 1)).argsort(2)
        shuffled = jnp.take_along_axis(messages, order, 2)
        messages = shuffled.reshape(*messages.shape[:2], workload.bucket_size, -1, messages.shape[3]).mean(2)
    center = _compute_median(messages)
    for _ in range(_WEISZFELD_ITERATIONS):
        weights = 1 / jnp.linalg.norm(messages - center, axis=3, keepdims=True).clip(1e-12)
        center = (weights * messages).sum(2, keepdims=True) / weights.sum(2, keepdims=True)
    return center


def _compute_median(messages: Any) -> Any:
    """Sorts by odd-even transposition, whose elementwise operators XLA can fuse."""
    rows = jnp.split(messages, messages.shape[2], 2)
    for sweep in range(len(rows)):
        for index in range(sweep % 2, len(rows) - 1, 2):
            pair = rows[index : index + 2]
            rows[index : index + 2] = jnp.minimum(*pair), jnp.maximum(*pair)
    return (rows[(len(rows) - 1) // 2] + rows[len(rows) // 2]) / 2
