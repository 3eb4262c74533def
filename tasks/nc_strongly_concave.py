from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

import saddlebench as sb

from .nonconvex_base import MEAN_STATIONARITY, PHI, STATIONARITY, NonconvexGame, sample_orthogonal_matrix


class AffineResidual(NamedTuple):
    """r = Bx - b."""

    matrix: Tensor
    offset: Tensor

    def compute_residual(self, x: Tensor) -> Tensor:
        return x @ self.matrix.T - self.offset


def _compute_regularizer_gradient(x: Tensor) -> Tensor:
    return 4 * x / (1 + x.square()).square()


@sb.register_task("nc-strongly-concave", version=1)
class NonconvexStronglyConcave(NonconvexGame):
    """Nonconvex in x and strongly concave in y: 2 sum x^2/(1+x^2) + y'r - |y|^2/2, with r = Bx - b."""

    scoring: ClassVar = sb.Scoring(
        (STATIONARITY, MEAN_STATIONARITY, PHI), point="last", target=0.01, note="Stationarity is |grad Phi|."
    )
    lipschitz: ClassVar[float] = 5.0
    problem_class: ClassVar = "nonconvex-strongly-concave"

    @cached_property
    def domain(self) -> sb.Domain:
        return sb.Domain(sb.Box(self.n), sb.Box(self.n))

    def create_instance(self, rng: np.random.Generator) -> tuple[Tensor, AffineResidual]:
        left, right = sample_orthogonal_matrix(rng, self.n), sample_orthogonal_matrix(rng, self.n)
        matrix = left * torch.linspace(1, 0.3, self.n) @ right
        start = torch.cat([torch.ones(self.n), torch.zeros(self.n)])  # Phi is nonconvex at this point.
        return start, AffineResidual(matrix, torch.from_numpy(rng.standard_normal(self.n)))

    def compute_objective(self, x: Tensor, y: Tensor, data: AffineResidual) -> Tensor:
        return self.compute_stationarity_terms(x, data)[0] - (y - data.compute_residual(x)).square().sum() / 2

    def compute_partial_gradients(self, x: Tensor, y: Tensor, data: AffineResidual) -> tuple[Tensor, Tensor]:
        return _compute_regularizer_gradient(x) + y @ data.matrix, data.compute_residual(x) - y

    def compute_stationarity_terms(self, x: Tensor, data: AffineResidual) -> tuple[Tensor, Tensor]:
        r = data.compute_residual(x)
        phi = (2 * x.square() / (1 + x.square()) + r.square() / 2).sum()
        return phi, _compute_regularizer_gradient(x) + r @ data.matrix


@sb.register_task("nc-pl", version=1)
class NonconvexPL(NonconvexStronglyConcave):
    """The same Phi, but in y only PL and not concave: Phi(x) - sum (e^2 + 3 sin^2 e)/2, with e = y - r."""

    lipschitz: ClassVar[float] = 13.0
    problem_class: ClassVar = "nonconvex-pl"

    def compute_objective(self, x: Tensor, y: Tensor, data: AffineResidual) -> Tensor:
        return super().compute_objective(x, y, data) - 1.5 * (y - data.compute_residual(x)).sin().square().sum()

    def compute_partial_gradients(self, x: Tensor, y: Tensor, data: AffineResidual) -> tuple[Tensor, Tensor]:
        r = data.compute_residual(x)
        penalty_gradient = (y - r) + 1.5 * (2 * (y - r)).sin()
        return _compute_regularizer_gradient(x) + (r + penalty_gradient) @ data.matrix, -penalty_gradient
