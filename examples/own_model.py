"""Train a module of your own on clips, and run it on an endless stream in windows.

python examples/own_model.py
edgessm export examples/own_model.py:build --weights tones.pt --window 48 --hop 16
"""

import math

import torch
from torch import nn

import edgessm
import edgessm.nn

CLIP_EVENTS = 48
PERIODS = torch.tensor([4.0, 8.0, 16.0])  # in events, one for each class


class ToneClassifier(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Linear(1, width)
        self.mixer = edgessm.nn.Mamba(width, d_state=8)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(PERIODS))

    def forward(self, x):
        hidden = self.embed(x)
        hidden = self.norm(hidden + self.mixer(hidden))
        return self.head(hidden.mean(dim=1))


def build():
    return ToneClassifier()


def tones(labels, length):
    """A noisy sine wave for each label, [labels, length, 1]."""
    turns = torch.arange(length) / PERIODS[labels, None] + torch.rand(len(labels), 1)
    return (torch.sin(2 * math.pi * turns) + 0.2 * torch.randn_like(turns))[..., None]


def train(model, steps=150):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        labels = torch.randint(len(PERIODS), (16,))
        loss = nn.functional.cross_entropy(model(tones(labels, CLIP_EVENTS)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def main():
    torch.manual_seed(0)
    model = build()
    train(model)
    torch.save(model.state_dict(), "tones.pt")
    bundle = edgessm.convert(model, "tones.edgessm", window=CLIP_EVENTS, hop=16)

    played = torch.tensor([0, 2, 1])
    stream = tones(played, 2 * CLIP_EVENTS).flatten(0, 1).numpy()
    session = edgessm.load(bundle).session()
    outputs = (session.step(x=x) for x in stream)
    print("played:", played.tolist())
    print("heard: ", [int(out["logits"].argmax()) for out in outputs if out["ready"]])


if __name__ == "__main__":
    main()
