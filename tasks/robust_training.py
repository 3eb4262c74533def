from typing import ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor

import saddlebench as sb

from .vision.classification import TEST_SET_NOTE, ClassificationTask, compute_losses

ASCENT_STEPS, ATTACKED_IMAGES = 20, 1000


@sb.register_task("robust-training", version=1)
class RobustTraining(ClassificationTask):
    """A classifier against one perturbation y, of length up to `radius`, that is added to every image."""

    radius: PositiveFloat = 1.0

    timescale_ratio: ClassVar[float] = 100  # At equal learning rates, y lags the worst perturbation.
    scoring: ClassVar = sb.Scoring(
        (
            sb.Metric("robust_accuracy", "robust accuracy", lower_is_better=False, bounds=(0, 1)),
            sb.Metric("robust_loss", "robust loss"),
            sb.Metric("accuracy", "accuracy", lower_is_better=False, bounds=(0, 1)),
        ),
        point="last",
        target=0.7,
        note=f"Robust scores are under the worst perturbation that {ASCENT_STEPS} ascent steps find. " + TEST_SET_NOTE,
    )

    def create_adversary_set(self, pixels: int) -> sb.Ball:
        return sb.Ball(pixels, self.radius)

    def compute_objective(self, x: Tensor, y: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        return compute_losses(self.network.at(x)(images + y), labels).mean()

    def evaluate(self, z: Tensor, data: Tensor) -> dict[str, Tensor]:
        """The ascent starts from 0 and not from the method's y, so a method cannot choose its own test."""
        (x, learned_perturbation), (images, labels) = self.domain.split(z), self.get_test_set(z)
        y = torch.zeros_like(learned_perturbation)
        for _ in range(ASCENT_STEPS):
            slope = torch.func.grad(self.compute_objective, 1)(x, y, images[:ATTACKED_IMAGES], labels[:ATTACKED_IMAGES])
            y = self.domain.y.project(y + self.radius / 2 * torch.nn.functional.normalize(slope, dim=0))
        clean, attacked = (self.network.at(x)(inputs) for inputs in (images, images + y))
        return {
            "robust_accuracy": (attacked.argmax(1) == labels).double().mean(),
            "robust_loss": compute_losses(attacked, labels).mean(),
            "accuracy": (clean.argmax(1) == labels).double().mean(),
        }

    @property
    def problem_properties(self) -> sb.ProblemProperties:
        return sb.ProblemProperties("nonconvex-nonconcave", heterogeneous=not self.homogeneous)
