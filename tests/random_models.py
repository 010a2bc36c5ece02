"""Small models of every family, with odd sizes and every option."""

import torch
from hypothesis import strategies as st

from edgessm.models import FAMILIES

_flag = st.booleans()
_mode = st.sampled_from(["lti", "input_dependent"])
_SIZES = {"d_model": st.integers(3, 7), "n_layers": st.integers(1, 2), "d_state": st.integers(2, 5)}
_STACK = _SIZES | {
    "norm": st.sampled_from(["rms", "layer"]),
    "final_norm": _flag,
    "d_mlp": st.sampled_from([0, 5]),
    "expand": st.integers(1, 3),
}
_CORE = _STACK | {"d_conv": st.integers(1, 4), "bias": _flag, "conv_bias": _flag}
_HAWKES = _CORE | {"form": st.sampled_from(["paper", "released"])}
_S5 = _SIZES | {
    "learn_lambda": st.sampled_from(["standard", "exp", "stable", "softplus"]),
    "clip_eigs": _flag,
    "discretization": st.sampled_from(["zoh", "bilinear"]),
    "liquid": _flag,
    "d_conv": st.integers(0, 3),
    "ff_mult": st.sampled_from([1, 1.5, 0]),
    "norm": st.sampled_from(["layer", "batch"]),
    "final_norm": _flag,
}
_WINDOW = {"n_heads": st.integers(1, 3), "max_span": st.sampled_from([4, 2, 9])}
_OPTIONS = {
    "mhp": _HAWKES,
    "amhp": _HAWKES
    | {
        "ablation_mode": st.sampled_from(["full", "time_scaling_only", "dual_channel_only"]),
        "dataset_type": st.sampled_from(["default", "so", "retweet"]),
        "dt_rank": st.sampled_from([None, 3]),
    },
    "mamba1": _CORE
    | {"dt_rank": st.sampled_from([None, 3]), "inner_norm_eps": st.sampled_from([None, 1e-2])},
    "mamba2": _CORE
    | dict.fromkeys(["D_has_hdim", "rmsnorm", "norm_before_gate", "grouped_norm"], _flag)
    | {"dt_limit": st.sampled_from([None, (0.01, None), (0.0, 0.05)])},
    "mamba3": _STACK
    | {
        "d_state": st.sampled_from([4, 6, 10]),
        "rope_fraction": st.sampled_from([0.5, 1.0]),
        "a_activation": st.sampled_from(["heavy_tail", "softplus"]),
        "A_floor": st.sampled_from([1e-4, 0.7]),
        "is_outproj_norm": _flag,
        "is_mimo": _flag,
        "mimo_rank": st.integers(1, 3),
    },
    "tides": _S5
    | dict.fromkeys(["lambda_re_mode", "lambda_im_mode", "bc_mode", "step_mode"], _mode)
    | {
        "lambda_encoder_depth": st.integers(0, 2),
        "bc_rank": st.integers(-1, 3),
        "proj_norm": _flag,
    },
    "s5": _S5,
    "s2p2": _SIZES
    | dict.fromkeys(["pre_norm", "post_norm", "int_backward_variant", "relative_time"], _flag)
    | {
        "n_layers": st.integers(1, 3),
        "act_func": st.sampled_from(["gelu", "full_glu", "half_glu"]),
    },
    "thp": {name: _STACK[name] for name in _STACK if name != "expand"} | _WINDOW,
    "hybrid": _CORE
    | _WINDOW
    | {
        "attention": st.sampled_from(["gated", "always", "never"]),
        "min_span": st.integers(1, 3),
        "calm_events": st.integers(1, 5),
    },
}


@st.composite
def backbone_configs(draw, family=None):
    """Configs of one family, or of any."""
    family = family or draw(st.sampled_from(list(FAMILIES)))
    options = draw(st.fixed_dictionaries(_OPTIONS[family]))
    if family in ("mamba2", "mamba3"):
        ngroups, headdim = draw(st.integers(1, 3)), draw(st.sampled_from([3, 5]))
        channels = ngroups * draw(st.integers(1, 2)) * headdim
        options |= {"ngroups": ngroups, "headdim": headdim}
        if family == "mamba2":
            options["d_ssm"] = channels
            channels += draw(st.sampled_from([0, 3]))
        options["expand"] = channels / options["d_model"]
    return FAMILIES[family](**options)


def random_backbone(config, seed=0):
    """In eval mode, and moved off its initial values, some of which hide a part behind zeros."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        backbone = config.build().eval()
        for parameter in backbone.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return backbone
