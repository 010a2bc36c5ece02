"""The time of a forward and backward pass, against mambapy's parallel scan and EasyTPP's S2P2.

    pip install mambapy && pip install --no-deps easy-tpp
    python benchmarks/training.py

Both sides have the same sizes and batch, and take turns. S2P2 is timed twice: its layers
alone, and with each side's own likelihood. EasyTPP's samples the intensity at 10 points per gap,
and edgessm's is in closed form.
"""

import time
from functools import partial
from types import SimpleNamespace

import torch
from easy_tpp.model import S2P2
from mambapy.mamba import Mamba, MambaConfig

from edgessm.models import FAMILIES
from edgessm.models.tasks import Batch, Spec, build
from edgessm.report.tables import print_table
from edgessm.signature import Ids, Signature, Timing

SIZES = [(64, 8, 128), (64, 1, 2048), (64, 32, 32), (128, 8, 256)]  # d_model, batch, length
LAYERS, D_STATE, TYPES, ROUNDS = 4, 16, 10, 5
S2P2_OPTIONS = {  # those of the example that EasyTPP ships
    "act_func": "gelu",
    "pre_norm": False,
    "post_norm": True,
    "int_backward_variant": True,
    "relative_time": True,
}


def mamba_losses(d_model, batch, length):
    sizes = {"d_model": d_model, "n_layers": LAYERS, "d_state": D_STATE}
    ours, peer = FAMILIES["mamba1"](**sizes).build(), Mamba(MambaConfig(**sizes, pscan=True))
    x = torch.randn(batch, length, d_model)
    return lambda: ours(x).square().mean(), [lambda: peer(x).square().mean()]


def s2p2_losses(d_model, batch, length, likelihood):
    types, gaps = torch.randint(TYPES, (batch, length)), torch.empty(batch, length).exponential_()
    ones = torch.ones(batch, length)
    settings = {"d_model": d_model, "n_layers": LAYERS, "d_state": D_STATE, **S2P2_OPTIONS}
    signature = Signature(ids=Ids(name="type", count=TYPES), timing=Timing())
    ours = build(Spec(family="s2p2", task="point-process", settings=settings, signature=signature))
    now = {"type": types, "gap": gaps}
    following = {name: column.roll(-1, dims=1) for name, column in now.items()}

    def our_loss():
        if not likelihood:
            return ours.hidden(now).square().mean()
        losses = ours.losses(Batch(now, following, ones, ones, ones))
        return (losses.value + losses.auxiliary).mean()

    def peer_loss(for_loop):
        peer = S2P2(easytpp_config(d_model, for_loop))
        if not likelihood:
            inputs = None, gaps, types, None, None
            return lambda: peer(inputs)["right_us_BNH"][-1].square().mean()
        columns = {"time_delta_seqs": gaps, "type_seqs": types, "seq_non_pad_mask": ones.bool()}
        return lambda: peer.loglike_loss(**columns)[0]

    return our_loss, [peer_loss(False), peer_loss(True)]  # the faster of its two scans counts


def easytpp_config(d_model, for_loop):
    return SimpleNamespace(
        hidden_size=d_model,
        num_layers=LAYERS,
        num_event_types=TYPES,
        num_event_types_pad=TYPES + 1,
        pad_token_id=TYPES,
        loss_integral_num_sample_per_step=10,
        use_mc_samples=True,
        thinning=None,
        gpu=-1,
        model_specs={"P": D_STATE, "for_loop": for_loop, **S2P2_OPTIONS},
    )


def pass_seconds(loss):
    started = time.perf_counter()
    loss().backward()
    return time.perf_counter() - started


CONTESTS = {
    "mambapy": mamba_losses,
    "S2P2 layers": partial(s2p2_losses, likelihood=False),
    "S2P2 likelihood": partial(s2p2_losses, likelihood=True),
}


def main():
    rows = []
    for peer_name, make_losses in CONTESTS.items():
        for d_model, batch, length in SIZES:
            torch.manual_seed(0)
            ours, peers = make_losses(d_model, batch, length)
            rounds = [[pass_seconds(loss) for loss in (ours, *peers)] for _ in range(ROUNDS)]
            our_us, *peer_us = torch.tensor(rounds).amin(dim=0) * 1e6 / (batch * length)
            figures = f"{our_us:.1f}", f"{min(peer_us):.1f}", f"{min(peer_us) / our_us:.1f}x"
            rows.append((peer_name, d_model, batch, length, *figures))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} CPU threads, µs per event")
    print_table(["peer", "d_model", "batch", "length", "edgessm", "peer", "speed-up"], rows)


if __name__ == "__main__":
    main()
