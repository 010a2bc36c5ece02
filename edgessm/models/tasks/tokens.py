"""A model of the next token, or of the next type where times are not modelled."""

from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.models.tasks.base import Batch, Losses, Spec, TaskModel


class TokenModel(TaskModel):
    loss_name = "cross-entropy"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        assert spec.signature.ids is not None
        self.column = spec.signature.ids.name
        self.head = nn.Linear(self.d_model, spec.signature.ids.count)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"logits": self.head(self.hidden(inputs))}

    def losses(self, batch: Batch) -> Losses:
        logits, following = self(**batch.now)["logits"], batch.following[self.column]
        loss = F.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none")
        return Losses(loss.view_as(following), batch.followed)
