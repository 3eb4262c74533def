from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

import saddlebench as sb

from .diagonal_game import DiagonalCoefficients, DiagonalGame, WorkerTerms
from .linear_game import GAP_METRICS


@sb.register_task("coupled-regression", version=1)
class CoupledRegression(DiagonalGame):
    """Ridge regression as a saddle problem, with a matrix for each worker: lam |x|^2/2 + y'(A_m x - b_m) - |y|^2/2.

    After Hou et al. (2021). docs/tasks.md lists the differences from their experiment.
    """

    heterogeneity: NonNegativeFloat = 1.0
    coupling_heterogeneity: NonNegativeFloat = 1.0
    lam: Annotated[float, Field(ge=1e-8)] = 0.1

    scoring: ClassVar = sb.Scoring(GAP_METRICS, point="average", target=0.01)

    def create_instance(self, rng: np.random.Generator) -> tuple[Tensor, float, float]:
        return torch.from_numpy(rng.uniform(0, 2, self.n)), self.lam, 1.0

    def problem(self, rng: np.random.Generator, workers: int) -> sb.Problem:
        problem = super().problem(rng, workers)
        constants = problem.constants._replace(
            coupling_lipschitz=float(problem.data.coupling.abs().max()),
            convex_lipschitz_x=self.lam,
            convex_lipschitz_y=1.0,
        )
        return problem._replace(constants=constants)

    def convex_gradient(self, z: Tensor, data: DiagonalCoefficients, local: WorkerTerms, sample: sb.Sample) -> Tensor:
        return data.curvature * z

    def evaluate(self, z: Tensor, data: DiagonalCoefficients) -> dict[str, Tensor]:
        operator = self.compute_operator(z, data)
        return {"duality_gap": (operator.square() / (2 * data.curvature)).sum(), "kkt_residual": operator.norm()}
