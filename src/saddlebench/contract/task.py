"""The task contract."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from saddlebench.contract.feasible_sets import Domain
from saddlebench.contract.options import Configurable
from saddlebench.contract.pytrees import Tree
from saddlebench.errors import ContractError, InputError
from saddlebench.schema.guarantees import ProblemProperties
from saddlebench.schema.scoring import Scoring, TaskTiming


class SampleSize(NamedTuple):
    """The number of random values in one sample.

    Attributes:
        normal: The number of standard normal values.
        uniform: The number of uniform values.
    """

    normal: int = 0
    uniform: int = 0


class Sample(NamedTuple):
    """Standard normals in the task's dtype, and uniforms on [0, 1) in float64.

    The uniforms keep their precision so that `(uniform * n).long()` is a uniform index below n.
    """

    normal: Tensor
    uniform: Tensor


class Constants(NamedTuple):
    """The problem constants available to an algorithm.

    Attributes:
        domain_size: D, with |z|^2 / 2 <= D^2 on a bounded set.
        gradient_guess: G0, an estimate of the norm of a stochastic gradient.
        lipschitz: L, or None if unknown.
        strong_monotonicity: mu, or None if unknown.
        entropic_lipschitz: The mean game's L with the l1 norm on each simplex. None means `lipschitz`, an upper bound.
        coupling_lipschitz: The Lipschitz constant of the mean game's operator without its convex part and its
            regularizer. None means `lipschitz`, unless the task defines `convex_gradient`.
        convex_lipschitz_x: The Lipschitz constant of the x part of the mean game's `convex_gradient`.
        convex_lipschitz_y: That of its y part.
    """

    domain_size: float
    gradient_guess: float
    lipschitz: float | None = None
    strong_monotonicity: float | None = None
    entropic_lipschitz: float | None = None
    coupling_lipschitz: float | None = None
    convex_lipschitz_x: float | None = None
    convex_lipschitz_y: float | None = None


class Problem(NamedTuple):
    """The problem instance of one seed.

    Attributes:
        start: The initial point.
        constants: The constants available to algorithms.
        data: A pytree of tensors shared by all workers.
        local: A pytree of tensors with one row per worker, or a function that returns the rows for a vector of
            worker indices, so that only the sampled clients' data is created.
        sample_counts: Each worker's number of training rows, or None if the task has no dataset.
    """

    start: Tensor
    constants: Constants
    data: Tree = ()
    local: Tree = ()
    sample_counts: Tensor | None = None


class Defaults(NamedTuple):
    """The budget and seed count used when neither the command nor the suite specifies them.

    Attributes:
        rounds: The number of communication rounds.
        calls: The number of oracle calls per worker and round.
        seeds: The number of seeds.
        local_steps: If set, every algorithm takes this many steps per round, regardless of their oracle cost.
    """

    rounds: int = 100
    calls: int = 100
    seeds: int = 20
    local_steps: int | None = None


Shapes = Mapping[str, tuple[int, ...]]


class Task(Configurable, ABC):
    """Base class of tasks: a family of min-max problems with a stochastic oracle and metrics.

    Fields are the task's options.
    """

    smooth: ClassVar[bool] = True
    """Whether the objective is smooth."""
    dtype: ClassVar[torch.dtype] = torch.float64
    """The floating-point type of points and data."""
    neural: ClassVar[bool] = False
    """Whether the task runs on `--device`. Its methods must then compute on the device of z."""
    checkpoints: ClassVar[int] = 40
    """The approximate number of evaluations per run."""
    tuning_options: ClassVar[Mapping[str, Any]] = {}
    """Option values that tuning trials use instead, such as one that selects a validation split."""
    timescale_ratio: ClassVar[float] = 1.0
    """The order of magnitude of y's best learning rate over x's. Tuning widens the range of `lr_y` by this factor."""
    structures: ClassVar[tuple[str, ...]] = ()
    """The names that a method's `required_structure` may match. In a `client-mixture`, y is on the simplex of the M
    clients, and client m's objective is M y_m f_m(x) plus a term in x that all clients share."""
    uses_worker_count: ClassVar[bool] = False
    """Whether members such as `domain` read `worker_count`."""
    averages_buffers: ClassVar[bool] = True
    """Whether each communication round also averages a `ModuleTask`'s mutable buffers. If not, they stay local."""

    @property
    def worker_count(self) -> int:
        """M, the number of workers that `problem` receives. It requires `uses_worker_count`."""
        if "_worker_count" not in vars(self):
            raise ContractError("worker_count requires uses_worker_count = True, and is not set in __post_init__")
        return int(vars(self)["_worker_count"])

    @property
    @abstractmethod
    def scoring(self) -> Scoring:
        """The metrics, the evaluated point and the target value."""

    @property
    def problem_properties(self) -> ProblemProperties | None:
        """What tables compare with a method's `guarantees`. With None, no result is marked."""
        return None

    @property
    def defaults(self) -> Defaults:
        """The default budget and seed count."""
        return Defaults()

    @property
    @abstractmethod
    def domain(self) -> Domain:
        """The feasible sets of x and y."""

    @property
    @abstractmethod
    def sample_size(self) -> SampleSize:
        """The number of random values that `gradient` consumes per sample."""

    @abstractmethod
    def problem(self, rng: np.random.Generator, workers: int) -> Problem:
        """Generate a problem instance.

        Args:
            rng: The seeded random generator.
            workers: The number of workers.

        Returns:
            The instance. Its tensor shapes must not depend on the random values.
        """

    @abstractmethod
    def gradient(self, z: Tensor, data: Tree, local: Tree, sample: Sample) -> Tensor:
        """Compute one worker's stochastic gradient on one sample.

        Args:
            z: The concatenation of x and y.
            data: The problem's shared `data`.
            local: This worker's row of the problem's `local`.
            sample: The random values, as specified by `sample_size`.

        Returns:
            The concatenation of grad_x f and -grad_y f.
        """

    @abstractmethod
    def evaluate(self, z: Tensor, data: Tree) -> Mapping[str, Tensor | float]:
        """Compute the metrics at a feasible point.

        Args:
            z: The concatenation of x and y.
            data: The problem's shared `data`.

        Returns:
            The value of every metric in `scoring`, by name.
        """

    def sample_objective(self, z: Tensor, data: Tree, local: Tree, sample: Sample) -> Tensor:
        """Compute one worker's objective f on one sample, for `game.loss`. `gradient` is its operator.

        Args:
            z: The concatenation of x and y.
            data: The problem's shared `data`.
            local: This worker's row of the problem's `local`.
            sample: The random values, as specified by `sample_size`.

        Returns:
            A scalar tensor.

        Raises:
            InputError: If not overridden.
        """
        raise InputError("it calls game.loss, but the task does not define sample_objective")

    def weight_clients(self, problem: Problem) -> Problem:
        """Adapt an instance to `client_weights="samples"`.

        Args:
            problem: An instance with `sample_counts`.

        Returns:
            The instance whose metrics refer to the mean of the workers' objectives, weighted by `sample_counts`.

        Raises:
            InputError: If not overridden.
        """
        raise InputError("client_weights=samples needs a task with a dataset that defines weight_clients")

    def convex_gradient(self, z: Tensor, data: Tree, local: Tree, sample: Sample) -> Tensor | None:
        """Compute the part of `gradient` that belongs to the smooth convex terms p and q of f = p(x) + h(x, y) - q(y).

        The coupling h must be convex-concave if f is. A task that defines this method also sets the constants
        `coupling_lipschitz`, `convex_lipschitz_x` and `convex_lipschitz_y`.

        Args:
            z: The concatenation of x and y.
            data: The problem's shared `data`.
            local: This worker's row of the problem's `local`.
            sample: The random values, as specified by `sample_size`.

        Returns:
            The concatenation of grad p(x) and grad q(y), or None if all of f counts as coupling.
        """
        return None

    def regularizer_gradient(self, z: Tensor) -> Tensor | None:
        """Compute the part of `gradient` that belongs to a nonsmooth regularizer.

        Args:
            z: The concatenation of x and y.

        Returns:
            The subgradient that `gradient` adds, or None if the task has no regularizer.
        """
        return None

    def regularizer_prox(self, z: Tensor, step_size: Tensor | float) -> Tensor:
        """Apply the proximal operator of the regularizer and the feasible set.

        Args:
            z: The concatenation of x and y.
            step_size: The factor of the regularizer.

        Returns:
            A feasible point. Without a regularizer it is the projection of `z`.
        """
        return self.domain.project(z)

    def mean_objective(self, z: Tensor, data: Tree) -> Tensor | None:
        """Compute the noise-free objective f of the mean game.

        `saddlebench test` compares the oracle with its gradient.

        Args:
            z: The concatenation of x and y.
            data: The problem's shared `data`.

        Returns:
            A scalar tensor, or None if not implemented.
        """
        return None

    def averaged_game(self, data: Tree, normal: Tensor) -> Tree | None:
        """Build the mean game with its additive noise fixed.

        Args:
            data: The problem's shared `data`.
            normal: The fixed value of a sample's `normal`.

        Returns:
            The `data` of that game, or None if the noise is not additive.
        """
        return None

    def picture(self, z: Tensor, data: Tree) -> Tensor | None:
        """Render a point as an image.

        Args:
            z: The concatenation of x and y.
            data: The problem's shared `data`.

        Returns:
            A uint8 tensor of shape (channels, height, width), or None if the task has no image.
        """
        return None

    def real_scores(self, z: Tensor) -> Mapping[str, float] | None:
        """Compute a generative task's metrics on real data instead of generated data.

        Args:
            z: A point, used only to select the device.

        Returns:
            The metrics by name, or None if the task is not generative.
        """
        return None

    def label_counts(self, problem: Problem) -> Tensor | None:
        """Count each worker's rows per class.

        Args:
            problem: The problem instance.

        Returns:
            A tensor of shape (workers, classes), or None if the task has no labels.
        """
        return None

    def _estimate_timing(self) -> TaskTiming | None:
        """Return the times that the engines' estimates omit, such as those of scoring a large table."""
        return None

    @property
    def parameter_shapes(self) -> tuple[Shapes, Shapes]:
        """The ordered names and shapes of the network parameters in x and in y; empty without networks."""
        return {}, {}

    @property
    def fixed_tensors(self) -> dict[str, Tensor]:
        """The networks' other tensors, which are not trained, as `x.NAME` and `y.NAME`."""
        return {}

    def _get_state_dict_sources(self) -> dict[str, str]:
        """Map each key of the networks' state dicts to the name of its tensor; empty if the keys are those names."""
        return {}

    def _get_buffers(self, data: Tree) -> dict[str, Tensor]:
        """Return the buffers in `data` that an oracle call changes. A task with any defines the next three methods."""
        return {}

    def _replace_buffers(self, data: Tree, buffers: dict[str, Tensor]) -> Tree:
        raise NotImplementedError

    def _compute_gradient_and_buffers(
        self, z: Tensor, data: Tree, local: Tree, sample: Sample
    ) -> tuple[Tensor, dict[str, Tensor]]:
        raise NotImplementedError

    def _prepare_scoring_buffers(self, z: Tensor, data: Tree, *, recalibrate: bool) -> dict[str, Tensor]:
        """Return the buffers with which `z` is scored. `recalibrate` is set if they were not trained at `z`."""
        raise NotImplementedError


def bind_worker_count(task: Task, workers: int) -> Task:
    """Return a copy of `task` with its `worker_count` set, or `task` itself if it does not use one."""
    if not task.uses_worker_count or vars(task).get("_worker_count") == workers:
        return task
    bound = copy.copy(task)
    vars(bound)["_worker_count"] = workers
    return bound
