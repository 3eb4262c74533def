"""The services that an engine provides to one worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from saddlebench.contract.pytrees import Tree
from saddlebench.contract.task import Sample, Task
from saddlebench.engines.buffers import evaluate_oracle
from saddlebench.engines.byzantine import aggregate_messages, corrupt_messages
from saddlebench.engines.mixing import MixingTable
from saddlebench.engines.random_streams import StreamKind
from saddlebench.schema.cell_spec import Aggregation

type DrawFunction = Callable[[StreamKind, tuple[int, ...]], Tensor]


class WorkerChannel(ABC):
    """A worker's access to random numbers, collectives and the oracle."""

    @abstractmethod
    def draw_numbers(self, kind: StreamKind, count: int) -> Tensor:
        """Returns the next `count` numbers of the stream `kind`, as a float64 vector."""

    @abstractmethod
    def sum_over_workers(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns each tensor summed over all workers."""

    @abstractmethod
    def gather_over_workers(self, tensors: list[Tensor], *, neighbors_only: bool = False) -> list[Tensor]:
        """Returns each tensor stacked over the workers. With `neighbors_only`, other rows may hold anything."""

    @abstractmethod
    def get_worker_index(self) -> Tensor:
        """Returns this worker's index as an int64 tensor."""

    def mix_over_neighbors(self, tensors: list[Tensor], table: MixingTable) -> list[Tensor]:
        """Returns each tensor's weighted sum over this worker's row of `table`."""
        index = self.get_worker_index().view(1)
        neighbors, weights = (torch.as_tensor(array).index_select(0, index)[0] for array in table[:2])
        mixed = []
        for stack in self.gather_over_workers(tensors, neighbors_only=True):
            row_weights = weights.to(stack.dtype).view(-1, *[1] * (stack.dim() - 1))
            mixed.append((row_weights * stack.index_select(0, neighbors)).sum(0))
        return mixed

    def gather_under_attack(self, message: Tensor, rule: Aggregation, draw: DrawFunction) -> Tensor:
        """Returns the vector `message` stacked over the workers, with the attack in the Byzantine workers' rows."""
        (matrix,) = self.gather_over_workers([message])
        return corrupt_messages(matrix, rule, partial(draw, StreamKind.ATTACK_NORMAL))

    def aggregate_over_workers(self, message: Tensor, rule: Aggregation, draw: DrawFunction) -> Tensor:
        """Returns the unweighted aggregate of the rows of `gather_under_attack`."""
        matrix = self.gather_under_attack(message, rule, draw)
        return aggregate_messages(matrix, rule, partial(draw, StreamKind.BUCKET_UNIFORM))

    def call_oracle(self, task: Task, z: Tensor, data: Tree, local: Tree, sample: Sample) -> Tensor:
        """For a task with buffers, `z` and the result include them: see `evaluate_oracle`."""
        return evaluate_oracle(task, z, data, local, sample)

    def get_inactive_gradient(self, gradient: Tensor) -> Tensor:
        """Returns the replacement for `gradient` in `sync` on an inactive worker, which is not charged for it."""
        return torch.zeros_like(gradient)

    def average_over_batch(self, oracle: Callable[[Sample], Tensor], batch: Sample) -> Tensor:
        """Returns the mean of `oracle` over the rows of `batch`."""
        first, *others = map(Sample, *batch, strict=True)
        return sum(map(oracle, others), oracle(first)) / len(batch.normal)
