"""Byzantine attacks and robust aggregators. A matrix of messages has one row for each worker."""

import math
from collections.abc import Callable
from statistics import NormalDist

import torch
from torch import Tensor

from saddlebench.schema.cell_spec import Aggregation

GAUSSIAN_ATTACK_DEVIATION, IPM_ATTACK_FACTOR = 10.0, 0.1
MIN_ALIE_DEVIATIONS = 1.0
"""With few attackers, the paper's quantile is near or below 0, which would be no attack."""

WEISZFELD_ITERATIONS, MIN_DISTANCE = 8, 1e-12


def corrupt_messages(messages: Tensor, rule: Aggregation, draw_normals: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
    """Returns `messages` with the last `rule.byzantine` rows replaced by the attack."""
    if rule.attack is None:
        return messages
    honest, replaced = messages[: -rule.byzantine], messages[-rule.byzantine :]
    match rule.attack:
        case "sign-flip":
            attack = -replaced
        case "gaussian":
            attack = GAUSSIAN_ATTACK_DEVIATION * draw_normals(tuple(replaced.shape)).to(messages.dtype)
        case "ipm":  # Xie, Koyejo and Gupta (2020)
            attack = -IPM_ATTACK_FACTOR * honest.mean(0)
        case "alie":  # Baruch, Baruch and Goldberg (2019)
            attack = honest.mean(0) - compute_alie_deviations(len(messages), rule.byzantine) * honest.std(0)
    return torch.cat([honest, attack.expand_as(replaced)])


def compute_alie_deviations(workers: int, byzantine: int) -> float:
    """Returns the number of standard deviations by which ALIE shifts the honest mean."""
    honest_count, supporter_count = workers - byzantine, workers // 2 + 1 - byzantine
    return max(NormalDist().inv_cdf((honest_count - supporter_count) / honest_count), MIN_ALIE_DEVIATIONS)


def count_trimmed_rows(rule: Aggregation, row_count: int) -> int:
    """Returns how many values a robust aggregator drops from each end of a sorted column."""
    return rule.byzantine if rule.aggregator == "trimmed-mean" else (row_count - 1) // 2


def has_honest_buckets(workers: int, byzantine: int, bucket_size: int) -> bool:
    """Returns whether most buckets are honest, however the workers are assigned to them."""
    return 2 * byzantine < math.ceil(workers / bucket_size)


def get_default_bucket_size(workers: int, byzantine: int) -> int:
    return 2 if has_honest_buckets(workers, byzantine, 2) else 1


def aggregate_messages(
    messages: Tensor, rule: Aggregation, draw_uniforms: Callable[[tuple[int, ...]], Tensor]
) -> Tensor:
    """Applies a robust aggregator to the means of random buckets (Karimireddy, He and Jaggi, 2022)."""
    if rule.aggregator == "mean":
        return messages.mean(0)
    if rule.bucket_size > 1:
        shuffled = messages[draw_uniforms((len(messages),)).argsort(stable=True)]
        bucket_count = math.ceil(len(messages) / rule.bucket_size)
        buckets = torch.arange(len(messages)) % bucket_count
        members = (torch.arange(bucket_count)[:, None] == buckets).to(messages.dtype)
        messages = members @ shuffled / members.sum(1, keepdim=True)
    trim_count = count_trimmed_rows(rule, len(messages))
    center = messages.sort(dim=0).values[trim_count : len(messages) - trim_count].mean(0)
    for _ in range(WEISZFELD_ITERATIONS if rule.aggregator == "geometric-median" else 0):
        weights = 1 / torch.linalg.vector_norm(messages - center, dim=1).clamp(min=MIN_DISTANCE)
        center = weights @ messages / weights.sum()
    return center
