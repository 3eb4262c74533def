"""The state that sampled clients keep between their rounds."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saddlebench.contract.algorithm import Algorithm
from saddlebench.contract.pytrees import Tree, tree_flatten, tree_leaves, tree_unflatten
from saddlebench.engines.random_streams import Indices
from saddlebench.errors import ContractError

ROW_INDEX_DTYPE = np.dtype(np.int32)
WRONG_CLIENT_STATE_MESSAGE = (
    "its results change when only the sampled clients are simulated. get_client_state must select all that differs "
    "between workers after sync. That part must start equal on all workers, sync must leave it unchanged on an "
    "inactive worker, and init must not communicate"
)


def require_shared_state(leaves: list[Tensor]) -> None:
    """Raises `ContractError` unless each leaf is equal, up to rounding, along its axis 1 of workers."""
    for leaf in leaves:
        tolerance = torch.finfo(leaf.dtype).eps ** 0.5 if leaf.is_floating_point() else 0
        values = leaf.double()
        scales = values.abs() + (values.abs().nanmedian().clamp(max=1) if leaf.numel() else 0)
        if ((values - values[:, :1]).abs() > tolerance * scales).any():  # NaN, from a diverged seed, compares false.
            raise ContractError(WRONG_CLIENT_STATE_MESSAGE)


def find_client_leaves(algorithm: Algorithm, state: Tree) -> list[int]:
    """Returns the indices, among the leaves of `state`, of those that `get_client_state` selects."""
    leaves, structure = tree_flatten(state)
    markers = [object() for _ in leaves]  # Two leaves may be the same tensor.
    try:
        selected = tree_leaves(algorithm.get_client_state(tree_unflatten(markers, structure)))
        indices = sorted({markers.index(leaf) for leaf in selected})
    except (AttributeError, TypeError, ValueError) as error:
        raise ContractError("get_client_state must only select parts of the state, such as state.error") from error
    if not all(isinstance(leaves[index], Tensor) for index in indices):
        raise ContractError("a client's state must hold only tensors")
    return indices


class ClientStateTable:
    """Row s is the initial state for seed s. A client gets its own row when it is first stored."""

    def __init__(self, seed_count: int, client_count: int, max_sampled_clients: int) -> None:
        self._seed_count, self._capacity = seed_count, seed_count * (1 + max_sampled_clients)
        self._initial_rows = np.arange(seed_count)[:, None]
        self._key_offsets = client_count * self._initial_rows
        self._key_count = seed_count * client_count
        self._rows = np.zeros(0, ROW_INDEX_DTYPE)
        """The row of each key, which is a seed and a client. It is 0 until the client is stored."""
        self._stored_keys: list[int] = []
        self._leaves: list[Tensor] = []

    def allocate_rows(self, first_rows: list[Tensor]) -> None:
        self._rows, self._stored_keys = np.zeros(self._key_count if first_rows else 0, ROW_INDEX_DTYPE), []
        self._leaves = [leaf.new_empty(self._capacity, *leaf.shape[1:]) for leaf in first_rows]
        for column, leaf in zip(self._leaves, first_rows, strict=True):
            column[: len(leaf)] = leaf

    def store_client_states(self, clients: Indices, leaves: list[Tensor]) -> None:
        if not self._leaves:
            return
        keys = clients + self._key_offsets
        if not (rows := self._rows[keys]).all():
            self._assign_rows(np.unique(keys[rows == 0]).tolist())
        index = self._convert_to_index(self._rows[keys])
        for column, leaf in zip(self._leaves, leaves, strict=True):
            if (leaf.shape[2:], leaf.dtype) != (column.shape[1:], column.dtype):
                raise ContractError("the tensors of a client's state must keep their initial shapes and dtypes")
            column[index] = leaf

    def load_client_states(self, clients: Indices) -> list[Tensor]:
        if not self._leaves:
            return []
        rows = self._rows[clients + self._key_offsets]
        index = self._convert_to_index(np.where(rows, rows, self._initial_rows))
        return [column[index] for column in self._leaves]

    @property
    def _row_count(self) -> int:
        return self._seed_count + len(self._stored_keys)

    def _assign_rows(self, keys: list[int]) -> None:
        self._rows[keys] = self._row_count + np.arange(len(keys))
        self._stored_keys += keys

    def _convert_to_index(self, rows: NDArray[np.integer]) -> Tensor:
        return torch.as_tensor(rows, dtype=torch.int64, device=self._leaves[0].device)

    def get_state(self) -> Any:
        return [list(self._stored_keys), [column[: self._row_count].clone() for column in self._leaves]]

    def load_state(self, state: Any, device: str) -> None:
        keys, leaves = state
        self.allocate_rows([leaf.to(device) for leaf in leaves])
        self._assign_rows(keys)
