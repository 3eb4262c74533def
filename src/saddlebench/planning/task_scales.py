"""The units of hyperparameter defaults and tuning ranges, which follow from a task's constants."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import Field
from typing import Any

from saddlebench.contract.algorithm import Algorithm
from saddlebench.contract.options import TASK_SCALES, list_scaled_defaults
from saddlebench.contract.task import Task
from saddlebench.engines.job import create_problem
from saddlebench.errors import ContractError, InputError, format_error_location
from saddlebench.plugins.configuration import ConfiguredPlugin
from saddlebench.plugins.object_digest import preserve_versions
from saddlebench.schema.cell_spec import FIRST_TUNING_SEED

_STEP_FRACTION, _NETWORK_STEP_FRACTION = 0.03, 0.25
"""A network's D and G0 are conventions, whose ratio is already a small step."""

_scales: dict[tuple[int, int], Mapping[str, float]] = {}
"""Keyed by identity, because a task's options need not be hashable."""


def compute_scaled_defaults(algorithm: ConfiguredPlugin[Algorithm], task: Task, workers: int) -> dict[str, float]:
    """Returns the value on `task` of each scaled default that the user has not overridden."""
    options = {}
    for field in list_scaled_defaults(algorithm.instance):
        if field.name not in algorithm.fixed_options:
            scale = get_task_scales(task, workers)[field.metadata["scale"]]
            options[field.name] = round_significant(getattr(algorithm.instance, field.name) * scale)
    return options


def get_range_factor(option: Field[Any], task: Task) -> float:
    """Returns the task's `timescale_ratio` if `option` is `lr_y` in multiples of another option, and 1 otherwise."""
    if option.name != "lr_y" or option.metadata.get("scale") in (None, *TASK_SCALES):
        return 1
    if not 0 < task.timescale_ratio < math.inf:
        raise ContractError(
            f"{type(task).__name__}: timescale_ratio={task.timescale_ratio} must be positive and finite"
        )
    return task.timescale_ratio


def get_task_scales(task: Task, workers: int) -> Mapping[str, float]:
    """Returns each of `TASK_SCALES` on the first tuning seed, so that no scored instance affects a default.

    Raises:
        ContractError: The task violates its contract or raises an exception.
    """
    key = (id(task), workers)
    if key not in _scales:
        _scales[key] = _compute_task_scales(task, workers)
        weakref.finalize(task, _scales.pop, key)
    return _scales[key]


def _compute_task_scales(task: Task, workers: int) -> dict[str, float]:
    try:
        dimension = task.domain.size  # A task checks its size here, before `problem` allocates it.
        with preserve_versions({type(task)}):
            constants = create_problem(task, FIRST_TUNING_SEED, workers).constants
    except InputError:
        raise
    except Exception as error:
        raise ContractError(f"the task is broken: {format_error_location(error)}") from error
    domain_size, gradient_guess = float(constants.domain_size) or 1.0, float(constants.gradient_guess) or 1.0
    step_size = min(domain_size / gradient_guess, 1 / constants.lipschitz if constants.lipschitz else math.inf)
    scales = {
        "step_size": step_size,
        "stochastic_step_size": step_size * (_NETWORK_STEP_FRACTION if task.neural else _STEP_FRACTION),
        "coordinate_size": domain_size / math.sqrt(dimension),
        "domain_size": domain_size,
        "gradient_guess": gradient_guess,
    }
    # Rounding makes a cell's key independent of the processor's last bits.
    return {name: round_significant(value, 3) for name, value in scales.items()}


def round_significant(value: float, digits: int = 4) -> float:
    """Rounds `value`, so that the printed number reproduces a run."""
    return float(f"{value:.{digits}g}")
