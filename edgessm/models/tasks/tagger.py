"""A classifier of single events, for labels that change within a sequence."""

from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.models.tasks.base import Batch, Losses, Spec, TaskModel


class Tagger(TaskModel):
    loss_name = "cross-entropy"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        assert spec.classes is not None
        self.head = nn.Linear(self.d_model, len(spec.classes))

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"logits": self.head(self.hidden(inputs))}

    def losses(self, batch: Batch) -> Losses:
        loss = F.cross_entropy(self(**batch.now)["logits"].mT, batch.now["label"], reduction="none")
        return Losses(loss, batch.present)
