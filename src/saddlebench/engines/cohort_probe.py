"""Checks that simulating only the sampled clients gives the results of simulating all of them."""

from dataclasses import replace

import torch

from saddlebench.contract.algorithm import declares_client_state
from saddlebench.contract.module_task import ModuleTask
from saddlebench.contract.pytrees import tree_leaves
from saddlebench.contract.server_client import ServerClientAlgorithm
from saddlebench.engines.client_states import ROW_INDEX_DTYPE, WRONG_CLIENT_STATE_MESSAGE, find_client_leaves
from saddlebench.engines.cost_probe import CostProbe, measure_phase_costs
from saddlebench.engines.job import Job
from saddlebench.errors import ContractError, InputError

_CLIENTS, _COHORT_SIZE, _ROUNDS, _LOCAL_STEPS = 4, 2, 6, 2


def restrict_to_cohort(job: Job) -> Job:
    """Returns the job that simulates only the sampled clients, or `job` if its method needs all of them.

    Raises:
        ContractError: The method's `get_client_state` is wrong, or is missing although it has sampling weights.
    """
    if not (job.partial or job.has_sampling_weights):
        return job
    if not declares_client_state(job.algorithm):
        if job.has_sampling_weights:
            raise ContractError("get_sampling_weights requires get_client_state")
        return job
    if _keeps_buffers_local(job):
        if job.has_sampling_weights:
            raise InputError("it chooses its clients but does not communicate in sync, so they receive no buffers")
        return job
    if not (isinstance(job.algorithm, ServerClientAlgorithm) or _matches_population(job)):
        raise ContractError(WRONG_CLIENT_STATE_MESSAGE)
    return job.select_cohort()


def _keeps_buffers_local(job: Job) -> bool:
    """Whether the task has buffers that `sync` never sends, so that the next cohort cannot inherit them."""
    if not isinstance(job.task, ModuleTask) or isinstance(job.algorithm, ServerClientAlgorithm):
        return False
    cohort_job = replace(job.select_cohort(), local_steps=1)
    if not job.task._get_buffers(cohort_job.example_problem.data):
        return False
    return not measure_phase_costs(cohort_job).sync.cost.collectives


def _matches_population(job: Job) -> bool:
    small_job = replace(
        job,
        workers=_CLIENTS,
        active_workers=_COHORT_SIZE,
        problem_workers=job.workers,
        local_steps=min(job.local_steps, _LOCAL_STEPS),
        ignores_sampling_weights=True,
    )
    iterates = []
    for probe in map(CostProbe, (small_job, small_job.select_cohort())):
        probe.advance_to(min(job.rounds, _ROUNDS))
        iterates.append(torch.stack(list(probe.get_iterates().values())))
    tolerance = torch.finfo(job.task.dtype).eps ** 0.5
    return torch.allclose(iterates[0], iterates[1], rtol=tolerance, atol=tolerance, equal_nan=True)


def count_client_state_bytes(job: Job) -> int:
    """Returns the bytes that one seed's sampled clients may hold by the end of the run, with their index."""
    if not job.population:
        return 0
    state = next(CostProbe(job).run_phases()).state
    leaves = tree_leaves(state)
    row_bytes = sum(leaves[index].nbytes for index in find_client_leaves(job.algorithm, state))
    return job.max_sampled_clients * row_bytes + job.client_count * ROW_INDEX_DTYPE.itemsize if row_bytes else 0
