"""A classifier of whole sequences, which gives its opinion so far at every event."""

from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.models.tasks.base import Batch, Losses, Spec, TaskModel
from edgessm.nn import RunningMean


class Classifier(TaskModel):
    loss_name = "cross-entropy"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        assert spec.classes is not None
        self.mean = RunningMean()
        self.head = nn.Linear(self.d_model, len(spec.classes))

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        # The head is linear, so it may come first, and the carried mean is smaller that way.
        return {"logits": self.mean(self.head(self.hidden(inputs)))}

    def losses(self, batch: Batch) -> Losses:
        """Every prefix trains, so that every window has a gradient. Only the whole is judged."""
        loss = F.cross_entropy(self(**batch.now)["logits"].mT, batch.now["label"], reduction="none")
        weight = batch.progress**2 if self.training else 1 - batch.followed
        return Losses(loss, weight * batch.present)
