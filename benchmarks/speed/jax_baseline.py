"""LocalAdaSEG in JAX: jit and scan, one thread for each core, and JAX's own noise, shared by settings."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from saddlebench.engines.random_streams import Floats

from .jax_federation import aggregate_under_attack, mix_on_ring
from .workloads import CORES, Workload, score

jax.config.update("jax_enable_x64", True)
_MAX_UNROLLED_SIZE = 30
"""With lanes last, a product is unrolled over the columns."""


@partial(jax.jit, static_argnums=(0, 1))
def _run_rounds(
    workload: Workload, lanes_last: bool, games: Any, clients: Any, state: Any, key: Any, rounds: Any
) -> Any:
    """Vectors are (coordinates, workers, settings, seeds), or (seeds, settings, workers, coordinates).

    `clients` has the clients' b and c, and the cohorts. The last entry of `state` has every client's sum of squares.
    """
    n, a, (client_b, client_c, cohorts) = workload.n, games.a, clients
    seed_indices = np.arange(len(a))[:, None]

    def apply_layout(lanes_first: Any) -> Any:
        return lanes_first.T if lanes_last else lanes_first

    coordinates, workers = (0, 1) if lanes_last else (3, 2)
    rates = apply_layout(workload.rates[None, :, None, None])
    columns, rows = a.T[:, :, None, None], a.mT.T[:, :, None, None]

    def compute_operator(z: Any, xi: Any, b: Any, c: Any) -> Any:
        x, y = jnp.split(z, 2, coordinates)
        if lanes_last:
            ay, ax = sum(columns[j] * y[j] for j in range(n)), sum(rows[i] * x[i] for i in range(n))
        else:
            ay, ax = jnp.einsum("sij,sgmj->sgmi", a, y), jnp.einsum("sij,sgmi->sgmj", a, x)
        return jnp.concatenate([ay + b + xi, -(ax + c + xi)], coordinates)

    def step(b: Any, c: Any, state: Any, xi: Any) -> Any:
        w, total, _, squares = state
        eta = rates / jnp.sqrt(squares)
        z = jnp.clip(w - eta * compute_operator(w, xi[0], b, c), -1, 1)
        following = jnp.clip(w - eta * compute_operator(z, xi[1], b, c), -1, 1)
        moved = ((z - w) ** 2 + (z - following) ** 2).sum(coordinates, keepdims=True)
        return (following, total + z, z, squares + moved / (5 * eta**2)), None

    def run_round(index: Any, state: Any) -> Any:
        shape = (workload.local_steps, 2, *apply_layout(np.empty((len(a), 1, workload.workers, n))).shape)
        noise = workload.sigma * jax.random.normal(jax.random.fold_in(key, index), shape)
        (w, total, z, squares, table), coefficients = state, (client_b, client_c)
        if workload.federation == "cross-device":
            coefficients = client_b[seed_indices, cohorts[index]], client_c[seed_indices, cohorts[index]]
            squares = apply_layout(table[seed_indices, cohorts[index]][:, None, :, None])
        take_step = partial(step, *(apply_layout(rows[:, None]) for rows in coefficients))
        (w, total, z, squares), _ = jax.lax.scan(take_step, (w, total, z, squares), noise)
        if workload.federation == "cross-device":
            table = table.at[seed_indices, cohorts[index]].set(apply_layout(squares)[:, 0, :, 0])
        return jnp.broadcast_to(combine_iterates(index, w, jnp.sqrt(squares)), w.shape), total, z, squares, table

    def combine_iterates(index: Any, w: Any, weights: Any) -> Any:
        if workload.federation == "gossip":
            return mix_on_ring(weights * w, workers) / mix_on_ring(weights, workers)
        if workload.federation == "Byzantine":
            return apply_layout(aggregate_under_attack(workload, apply_layout(w), jax.random.fold_in(key, ~index)))
        return (weights * w).sum(workers, keepdims=True) / weights.sum(workers, keepdims=True)

    *vectors, table = jax.lax.fori_loop(*rounds, run_round, (*map(apply_layout, state[:-1]), state[-1]))
    return *map(apply_layout, vectors), table


def _run_shard(workload: Workload, lanes_last: bool, generator: str, seeds: list[int]) -> Floats:
    games, key = workload.select_games(seeds), jax.random.key(seeds[0], impl=generator)
    zeros = np.zeros((len(seeds), workload.settings, workload.workers, 2 * workload.n))
    coefficients = workload.client_coefficients[:, seeds] if workload.federation else np.array(games[1:3])[:, :, None]
    cohorts = workload.cohorts[:, seeds] if workload.federation == "cross-device" else None
    clients, table = jax.device_put((*coefficients, cohorts)), np.tile(games.g0[:, None] ** 2, coefficients.shape[2])
    state, done = (zeros, zeros, zeros, zeros[..., :1] + games.g0[:, None, None, None] ** 2, table), 0
    for stretch in (0, *workload.evaluation_intervals):
        state = _run_rounds(workload, lanes_last, games, clients, state, key, (done, done + stretch))
        done += stretch
        points = np.stack([np.asarray(state[1]) / max(done * workload.local_steps, 1), state[2]])
        points = points[:, :, :, : workload.honest_workers].mean(3)
        scores = score(games, points.swapaxes(1, 2))
    gaps: Floats = scores[0, 0]
    return gaps


def run(workload: Workload, lanes_last: bool, generator: str) -> Floats:
    lanes_last &= workload.n <= _MAX_UNROLLED_SIZE
    shares = [share.tolist() for share in np.array_split(range(workload.seeds), min(CORES, workload.seeds))]
    with ThreadPoolExecutor(CORES) as pool:
        return np.hstack(list(pool.map(partial(_run_shard, workload, lanes_last, generator), shares)))


VARIANTS = [
    partial(run, lanes_last=lanes_last, generator=generator)
    for lanes_last, generator in product((True, False), ("threefry2x32", "rbg"))
]
