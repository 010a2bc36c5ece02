"""Train an S2P2 with the easy-tpp package, and get the same log-likelihood from edgessm.

pip install --no-deps easy-tpp
python examples/easytpp_s2p2.py ../shared/data/events/taxi
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from easy_tpp.model import S2P2
from torch.nn.utils.rnn import pad_sequence

import edgessm
from edgessm.data import Columns, read_splits

TYPES, POINTS, BATCH, EPOCHS = 10, 10, 32, 3
CONFIG = {
    "model_id": "S2P2",
    "hidden_size": 32,
    "num_layers": 2,
    "num_event_types": TYPES,
    "num_event_types_pad": TYPES + 1,
    "pad_token_id": TYPES,
    "loss_integral_num_sample_per_step": POINTS,
    "use_mc_samples": True,
    "model_specs": {
        "P": 16,
        "act_func": "gelu",
        "for_loop": True,
        "pre_norm": False,
        "post_norm": True,
        "int_backward_variant": True,
        "relative_time": True,
    },
}


def easytpp_loss(model, sequences):
    """EasyTPP's negative log-likelihood per event."""
    gaps = [torch.tensor(np.diff(s["time"], prepend=s["time"][0])).float() for s in sequences]
    types = [torch.tensor(s["type"]).long() for s in sequences]
    padded = pad_sequence(types, batch_first=True, padding_value=TYPES)
    loss, count = model.loglike_loss(
        time_delta_seqs=pad_sequence(gaps, batch_first=True),
        type_seqs=padded,
        seq_non_pad_mask=padded != TYPES,
    )
    return loss / count


torch.manual_seed(0)
splits = read_splits(sys.argv[1], Columns(time_scale=1))
model = S2P2(SimpleNamespace(**CONFIG, thinning=None, gpu=-1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
sequences = list(splits.train.sequences())
for start in list(range(0, len(sequences), BATCH)) * EPOCHS:
    optimizer.zero_grad()
    easytpp_loss(model, sequences[start : start + BATCH]).backward()
    optimizer.step()
with torch.no_grad():
    theirs = -easytpp_loss(model.eval(), list(splits.test.sequences())).item()

with tempfile.TemporaryDirectory() as folder:
    checkpoint = Path(folder, "saved_model")
    torch.save(model.state_dict(), checkpoint)
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    same_rule = edgessm.evaluate(checkpoint, splits.test, integral="mean", points=POINTS)
    exact = edgessm.evaluate(checkpoint, splits.test)

print(f"EasyTPP                    {theirs:.6f}")
print(f"edgessm, EasyTPP's rule    {same_rule.log_likelihood:.6f}")
print(f"edgessm, Gauss quadrature  {exact.log_likelihood:.6f}")
assert abs(same_rule.log_likelihood - theirs) < 1e-4
