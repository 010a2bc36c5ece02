"""Trains for the score of the released Mamba Hawkes code, which `hawkes_table.py` reports.

The score reads an event's intensity from a state that has already seen the event, and integrates
only the type that came. It is no likelihood, so `edgessm train` does not offer it. Nor would it be
fair to take it from a model that was trained for the likelihood.
"""

import torch
from torch import nn
from torch.nn import functional as F

from edgessm.models.tasks import Losses
from edgessm.training import Pass, Trainer, split_settings
from edgessm.training.batches import Batches

POINTS = 16  # of a midpoint rule, in place of the released code's 100 random draws
GAP_ERROR_WEIGHT = 1e-4


class ReleasedObjective(nn.Module):
    """The released code's embedding, heads and loss, around any backbone."""

    def __init__(self, config, types):
        super().__init__()
        self.embed, self.backbone = nn.Embedding(types, config.d_model), config.build()
        self.level_head = nn.Linear(config.d_model, types)
        self.type_head = nn.Linear(config.d_model, types, bias=False)
        self.gap_head = nn.Linear(config.d_model, 1, bias=False)
        self.alpha, self.beta = nn.Parameter(torch.tensor(-0.1)), nn.Parameter(torch.tensor(1.0))

    def intensity(self, level):
        return F.softplus((self.beta * level).clamp(max=20)) / self.beta

    def score(self, hidden, kind, gap):
        level = self.level_head(hidden).gather(-1, kind[..., None])
        since = gap[..., None] * (torch.arange(POINTS) + 0.5) / POINTS
        integral = gap * self.intensity(level + self.alpha * since).mean(dim=-1)
        return (self.intensity(level[..., 0]) + 1e-9).log() - integral

    def losses(self, batch):
        kind, gap, following = batch.now["type"], batch.now["gap"], batch.following
        hidden = self.backbone(self.embed(kind), gap)
        type_loss = F.cross_entropy(self.type_head(hidden).mT, following["type"], reduction="none")
        gap_loss = (self.gap_head(hidden)[..., 0] - following["gap"]) ** 2
        auxiliary = (type_loss + GAP_ERROR_WEIGHT * gap_loss) * batch.followed
        return Losses(-self.score(hidden, kind, gap), batch.present, auxiliary)

    def calibrate(self, dev_losses):
        """It has no anomaly output to calibrate."""


def released_score(family, settings, splits, seed, checkpoint):
    """The mean score of the test events, at the best epoch on dev."""
    if family in ("mhp", "amhp"):
        settings = settings | {"form": "released", "final_norm": False}
    config, recipe = split_settings(family, settings, len(splits.train))
    torch.manual_seed(seed)
    types = 1 + max(int(part.columns["type"].max()) for part in splits)
    forward = Pass(ReleasedObjective(config, types))
    Trainer(forward, splits.train, splits.dev, recipe, checkpoint).fit(seed)
    checkpoint.unlink()
    return mean_score(forward, splits.test)


@torch.no_grad()
def mean_score(forward, events):
    batches = Batches(events, 4096, 128, torch.device("cpu"), cut=False)
    state = forward.start()
    windows = (forward.losses(batch, state) for batch in batches.windows(batches.pieces))
    return -sum(float((x.value * x.weight).sum()) for x in windows) / len(events)
