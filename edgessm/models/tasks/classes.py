"""The tasks that choose a class: of a sequence, of an event, or of the next token."""

from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.models.tasks.base import Batch, Losses, Spec, TaskModel
from edgessm.nn import RunningMean

# A classifier of whole sequences, which gives its opinion so far at every event.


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


# A classifier of single events, for labels that change within a sequence.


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


# A model of the next token, or of the next type where times are not modelled.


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
