"""One worker's side of a communication round: through a server, with a robust aggregator, or by gossip."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from saddlebench.contract.compression import Compressed, count_download_bytes, count_upload_bytes
from saddlebench.engines.byzantine import get_default_bucket_size
from saddlebench.engines.cost import Cost
from saddlebench.engines.job import Job
from saddlebench.engines.mixing import build_mixing_table
from saddlebench.engines.worker_channel import DrawFunction, WorkerChannel
from saddlebench.errors import InputError
from saddlebench.schema.cell_spec import Aggregation, Aggregator, Topology

Leaves = list[Tensor | Compressed]


class Collectives(NamedTuple):
    """Each operation returns what the worker receives, and the cost."""

    job: Job
    channel: WorkerChannel
    draw_numbers: DrawFunction
    active: Tensor
    sender_count: int

    def average_messages(
        self, leaves: Leaves, weight: Tensor | None, client_weight: Tensor | None
    ) -> tuple[list[Tensor], Cost]:
        """The server knows `client_weight`, so it is not charged."""
        job, values = self.job, _decode_leaves(leaves)
        bytes_up = sum(map(count_upload_bytes, leaves if weight is None else [*leaves, weight]))
        if client_weight is not None:
            weight = client_weight if weight is None else client_weight * weight
        if job.topology is not None:
            edge_count = build_mixing_table(job.topology, job.workers).directed_edge_count
            means = self._compute_weighted_means(values, weight, partial(self._mix_values, job.topology), 1)
            return means, Cost(collectives=1, gossip_bytes=edge_count * bytes_up)
        if job.aggregation is not None:
            means = self._aggregate_values(values, weight, job.aggregation)
        else:
            means = self._compute_weighted_means(values, weight, self._sum_active_values, self.sender_count)
        # The reply is dense after a robust aggregator, and for a worker that was inactive and missed earlier changes.
        is_dense = job.aggregation is not None or self.sender_count < job.client_count
        bytes_down = sum(count_download_bytes(leaf, self.sender_count) for leaf in (values if is_dense else leaves))
        return means, Cost(collectives=1, bytes_up=bytes_up, bytes_down=bytes_down)

    def aggregate_robustly(self, leaves: Leaves, aggregator: Aggregator) -> tuple[list[Tensor], Cost]:
        """Keeps the run's attack, and replaces its aggregator and its bucket size."""
        rule = self.job.aggregation or Aggregation()
        bucket_size = get_default_bucket_size(self.job.workers, rule.byzantine)
        rule = rule.model_copy(update={"aggregator": aggregator, "bucket_size": bucket_size})
        return self._replace(job=replace(self.job, aggregation=rule)).average_messages(leaves, None, None)

    def gather_messages(self, leaves: Leaves) -> tuple[list[Tensor], Cost]:
        job, values = self.job, _decode_leaves(leaves)
        if job.topology is not None:
            raise InputError("it calls game.all_gather, which needs a server, so it is not defined under a topology")
        if job.aggregation is not None and job.aggregation.byzantine:
            stacks = _split_columns(self._gather_corrupted_matrix(values, job.aggregation), values)
        elif self.sender_count < job.workers:
            *stacks, is_active = self.channel.gather_over_workers([*values, self.active])
            rows = (~is_active).long().argsort(stable=True)[: self.sender_count]
            stacks = [stack[rows] for stack in stacks]
        else:
            stacks = self.channel.gather_over_workers(values)
        size = sum(map(count_upload_bytes, leaves))
        return stacks, Cost(collectives=1, bytes_up=size, bytes_down=(self.sender_count - 1) * size)

    @staticmethod
    def _compute_weighted_means(
        values: list[Tensor], weight: Tensor | None, combine: Callable[[list[Tensor]], list[Tensor]], divisor: int
    ) -> list[Tensor]:
        if weight is None:
            return [total / divisor for total in combine(values)]
        *totals, total_weight = combine([*(weight * value for value in values), weight])
        return [total / total_weight for total in totals]

    def _sum_active_values(self, values: list[Tensor]) -> list[Tensor]:
        if self.sender_count < self.job.workers:
            values = [torch.where(self.active, value, torch.zeros_like(value)) for value in values]
        return self.channel.sum_over_workers(values)

    def _mix_values(self, topology: Topology, values: list[Tensor]) -> list[Tensor]:
        table = build_mixing_table(topology, self.job.workers)
        return self.channel.mix_over_neighbors(list(map(self._convert_to_float, values)), table)

    def _aggregate_values(self, values: list[Tensor], weight: Tensor | None, rule: Aggregation) -> list[Tensor]:
        if weight is None or rule.aggregator != "mean":  # A robust one ignores weights, which an attacker would choose.
            center = self.channel.aggregate_over_workers(self._join_values(values), rule, self.draw_numbers)
        else:
            matrix, weights = self._gather_corrupted_matrix(values, rule), self._gather_weights(weight, values)
            center = (weights * matrix).sum(0) / weights.sum(0)
        return _split_columns(center, values)

    def _gather_weights(self, weight: Tensor, values: list[Tensor]) -> Tensor:
        (weights,) = self.channel.gather_over_workers([self._join_values([weight.expand_as(v) for v in values])])
        return weights

    def _gather_corrupted_matrix(self, values: list[Tensor], rule: Aggregation) -> Tensor:
        return self.channel.gather_under_attack(self._join_values(values), rule, self.draw_numbers)

    def _join_values(self, values: list[Tensor]) -> Tensor:
        return torch.cat([self._convert_to_float(value).reshape(-1) for value in values])

    def _convert_to_float(self, value: Tensor) -> Tensor:
        return value if value.is_floating_point() else value.to(self.job.task.dtype)


def _decode_leaves(leaves: Leaves) -> list[Tensor]:
    return [leaf._value if isinstance(leaf, Compressed) else leaf for leaf in leaves]


def _split_columns(joined: Tensor, values: list[Tensor]) -> list[Tensor]:
    """Splits the last axis of `joined` into the shapes of `values`, and restores their floating-point types."""
    parts = joined.split([value.numel() for value in values], dim=-1)
    return [
        part.reshape((*joined.shape[:-1], *value.shape)).to(value.dtype if value.is_floating_point() else part.dtype)
        for part, value in zip(parts, values, strict=True)
    ]
