import math
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

import saddlebench as sb
from saddlebench.contract.pytrees import Tree

from .heterogeneity import sample_deviations
from .nonconvex_base import PHI

REAL_STD = 0.1
SQUARED_DISTANCE = sb.Metric("squared_distance", "squared distance")

_INITIAL_POINT = (0.2, 0.2, 0.0, 0.0)


@sb.register_task("gaussian-wgan", version=1)
class GaussianWGAN(sb.Task):
    """A Wasserstein GAN with four parameters that learns a one-dimensional Gaussian (Shen et al., 2024, Section 4.1).

    x = (mean, std) is the generator mean + std u, for a standard normal u, and y is the critic y1 v + y2 v^2. A
    worker's `local` is the (mean, std) of its real data. The workers' pooled data has mean 0 and std `REAL_STD`.
    """

    lam: PositiveFloat = 0.01
    batch: Annotated[int, Field(ge=1, le=2**20)] = 100
    heterogeneity: Annotated[float, Field(ge=0, le=1)] = 0.0

    timescale_ratio: ClassVar[float] = 100  # The critic's curvature is only 2 lam.
    domain: ClassVar = sb.Domain(sb.Box(2), sb.Box(2))
    scoring: ClassVar = sb.Scoring(
        (SQUARED_DISTANCE, PHI),
        point="last",
        target=1e-4,
        note=f"The distance is from the generator's (mean, |std|) to (0, {REAL_STD}).",
    )

    @property
    def sample_size(self) -> sb.SampleSize:
        return sb.SampleSize(normal=self.batch)

    def problem(self, rng: np.random.Generator, workers: int) -> sb.Problem:
        start, row_count = torch.tensor(_INITIAL_POINT), workers if self.heterogeneity else 1
        means = sample_deviations(rng, row_count, 1, self.heterogeneity * REAL_STD)
        stds = (REAL_STD**2 - means.square().mean()).clamp(min=0).sqrt().expand_as(means)
        gradient_norm = float(_compute_moment_errors(start[:2]).norm())  # The gradient in x is 0 where y is 0.
        constants = sb.Constants(float(start.norm()) / math.sqrt(2), gradient_norm)
        return sb.Problem(start, constants, local=torch.cat([means, stds], dim=1).expand(workers, -1))

    def gradient(self, z: Tensor, data: Tree, local: Tensor, sample: sb.Sample) -> Tensor:
        """Both players' gradients depend on the batch only through its first two moments."""
        x, y = self.domain.split(z)
        (mean, std), first, second = x, sample.normal.mean(), sample.normal.square().mean()
        mean_slope = y[0] + 2 * y[1] * (mean + std * first)
        std_slope = y[0] * first + 2 * y[1] * (mean * first + std * second)
        moment_errors = _compute_moments(local, first, second) - _compute_moments(x, first, second)
        return torch.cat([-torch.stack([mean_slope, std_slope]), 2 * self.lam * y - moment_errors])

    def sample_objective(self, z: Tensor, data: Tree, local: Tensor, sample: sb.Sample) -> Tensor:
        x, y = self.domain.split(z)
        real, generated = (mean + std * sample.normal for mean, std in (local, x))
        critic_difference: Tensor = y[0] * (real - generated) + y[1] * (real.square() - generated.square())
        return critic_difference.mean() - self.lam * y.square().sum()

    def mean_objective(self, z: Tensor, data: Tree) -> Tensor:
        x, y = self.domain.split(z)
        return (_compute_moment_errors(x) - self.lam * y) @ y

    def evaluate(self, z: Tensor, data: Tree) -> dict[str, Tensor]:
        x = self.domain.split(z)[0]
        return {
            # std and -std generate the same distribution.
            SQUARED_DISTANCE.name: x[0].square() + (x[1].abs() - REAL_STD).square(),
            PHI.name: _compute_moment_errors(x).square().sum() / (4 * self.lam),
        }

    @property
    def problem_properties(self) -> sb.ProblemProperties:
        return sb.ProblemProperties("nonconvex-strongly-concave", heterogeneous=self.heterogeneity > 0)


def _compute_moments(parameters: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Returns the first two moments of mean + std u, for `parameters` = (mean, std), from those of u."""
    mean, std = parameters
    return torch.stack([mean + std * first, mean.square() + 2 * mean * std * first + std.square() * second])


def _compute_moment_errors(x: Tensor) -> Tensor:
    """Returns the first two population moments of the pooled real data, minus those of the generator `x`."""
    return torch.stack([-x[0], REAL_STD**2 - x.square().sum()])
