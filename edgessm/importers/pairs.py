"""Complex weights as the real ones that our modules hold: real parts, then imaginary."""

import torch
from torch import Tensor

from edgessm.errors import CheckpointError
from edgessm.importers.settings import Settings


def into_state(b: Tensor) -> Tensor:
    """B [modes, width] as the weight that gives the pairs of B·u."""
    return torch.cat([b.real, b.imag])


def out_of_state(c: Tensor) -> Tensor:
    """C [width, modes] as the weight that gives Re(C·s) from the pairs of s."""
    return torch.cat([c.real, -c.imag], dim=1)


def refuse_bidirectional(modes: int, read_modes: int, settings: Settings) -> None:
    """A bidirectional layer reads two states, so its C is twice as wide."""
    if read_modes == 2 * modes:
        raise CheckpointError(
            "the model is bidirectional: each output depends on later events, so it cannot "
            "stream. Train it with bidir=False."
        )
    settings.known(bidir=False)
