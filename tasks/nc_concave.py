from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

import saddlebench as sb

from .nonconvex_base import MEAN_STATIONARITY, PHI, STATIONARITY, NonconvexGame, sample_orthogonal_matrix

RHO = 0.5
"""Phi's weak convexity."""
SMOOTHING = 0.25
"""The smoothing parameter of the Moreau envelope."""

MEAN_PHI = sb.Metric("mean_phi", "time-averaged Phi", time_average=True)

_INITIAL_DISTANCE = 0.25


class CoordinateFrame(NamedTuple):
    """s = Q(x - x0)."""

    rotation: Tensor
    solution: Tensor

    def transform_point(self, x: Tensor) -> Tensor:
        return (x - self.solution) @ self.rotation.T


def _compute_huber(distance: Tensor) -> Tensor:
    return torch.where(distance <= 1, distance.square() / 2, distance - 0.5)


@sb.register_task("nc-concave", version=2)
class NonconvexConcave(NonconvexGame):
    """Nonconvex in x and linear in y on the box [-1, 1]: y's - sum huber(s)/2, with s = Q(x - x0)."""

    # Stationarity also decreases far from the solution, so ranking by it would reward a diverging run.
    # Constant step sizes cycle, in the same phase on every seed, so the last iterate would rank that phase.
    scoring: ClassVar = sb.Scoring(
        (MEAN_PHI, PHI, STATIONARITY, MEAN_STATIONARITY),
        point="last",
        target=0.25,
        note="Stationarity is the norm of the gradient of Phi's Moreau envelope.",
    )
    lipschitz: ClassVar[float] = 1.29
    problem_class: ClassVar = "nonconvex-concave"
    timescale_ratio: ClassVar[float] = 100  # Without strong concavity, y must be much faster (Lin et al., 2020).

    @cached_property
    def domain(self) -> sb.Domain:
        return sb.Domain(sb.Box(self.n), sb.Box(self.n, -1, 1))

    def create_instance(self, rng: np.random.Generator) -> tuple[Tensor, CoordinateFrame]:
        frame = CoordinateFrame(sample_orthogonal_matrix(rng, self.n), torch.from_numpy(rng.standard_normal(self.n)))
        x = frame.solution + _INITIAL_DISTANCE * frame.rotation.sum(0)
        return torch.cat([x, torch.zeros(self.domain.y.size)]), frame

    def compute_objective(self, x: Tensor, y: Tensor, data: CoordinateFrame) -> Tensor:
        s = data.transform_point(x)
        return (y * s - RHO * _compute_huber(s.abs())).sum()

    def compute_partial_gradients(self, x: Tensor, y: Tensor, data: CoordinateFrame) -> tuple[Tensor, Tensor]:
        gradient_s, gradient_y = self.compute_frame_gradients(data.transform_point(x), y)
        return gradient_s @ data.rotation, gradient_y

    def compute_frame_gradients(self, s: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return y - RHO * s.clamp(-1, 1), s

    def compute_stationarity_terms(self, x: Tensor, data: CoordinateFrame) -> tuple[Tensor, Tensor]:
        distance = data.transform_point(x).abs()
        outer_gradient = ((1 - RHO * distance) / (1 - SMOOTHING * RHO)).clamp(min=1 - RHO)
        return (distance - RHO * _compute_huber(distance)).sum(), torch.minimum(distance / SMOOTHING, outer_gradient)

    def evaluate(self, z: Tensor, data: CoordinateFrame) -> dict[str, Tensor]:
        values = super().evaluate(z, data)
        return values | {MEAN_PHI.name: values[PHI.name]}


@dataclass(frozen=True)
class _BoxProduct:
    """The product of [-1, 1]^n and [-4, 4]^n."""

    size: int

    @property
    def largest_norm(self) -> float:
        return float((self.size / 2 * (1 + 4**2)) ** 0.5)

    def project(self, point: Tensor) -> Tensor:
        first, second = point.chunk(2, dim=-1)
        return torch.cat([first.clamp(-1, 1), second.clamp(-4, 4)], dim=-1)


@sb.register_task("nc-one-point-concave", version=2)
class NonconvexOnePointConcave(NonconvexConcave):
    """The same Phi, with a second block of y that is only star-concave: - sum q(y2 - sin s)/4.

    q(t) = |t| (1 - exp(-|t|)), so the game is neither concave nor PL in y.
    """

    lipschitz: ClassVar[float] = 2.5
    problem_class: ClassVar = "nonconvex-one-point-concave"

    @cached_property
    def domain(self) -> sb.Domain:
        return sb.Domain(sb.Box(self.n), _BoxProduct(2 * self.n))

    def compute_objective(self, x: Tensor, y: Tensor, data: CoordinateFrame) -> Tensor:
        first, second = y.chunk(2)
        distance = (second - data.transform_point(x).sin()).abs()
        return super().compute_objective(x, first, data) - (distance * (1 - (-distance).exp())).sum() / 4

    def compute_frame_gradients(self, s: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        first, second = y.chunk(2)
        gradient_s, gradient_first = super().compute_frame_gradients(s, first)
        e = second - s.sin()
        penalty_gradient = e.sign() * (1 + (e.abs() - 1) * (-e.abs()).exp()) / 4
        return gradient_s + penalty_gradient * s.cos(), torch.cat([gradient_first, -penalty_gradient])
