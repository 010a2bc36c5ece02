"""The Mamba Hawkes process (MHP, arXiv 2407.05302): a Mamba whose step is the gap between events.

Its adaptive form, A-MHP, adds a learned time scale and a dual-channel B. That paper scales each
gap. The authors' released code scales the timestamp and takes the difference afterwards, so it
depends on where time starts.
"""

import math
from typing import Literal, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from edgessm.models.mamba import MambaCoreConfig
from edgessm.models.stack import Layer, Stack
from edgessm.nn import GRU, Delay, RunningSum
from edgessm.nn.mamba import MambaCore, initial_dt_bias, log_uniform

Ablation = Literal["full", "time_scaling_only", "dual_channel_only"]
Dataset = Literal["default", "so", "retweet"]


class MHPConfig(MambaCoreConfig):
    # The paper steps by the real gap, with a zero-order hold. The authors' released code squashes
    # the gap into [0.69, 1] and takes an Euler step.
    form: Literal["paper", "released"] = "paper"

    def build_mixer(self) -> "HawkesCore":
        return GapMixer(self)

    def build(self) -> Stack:
        return MHP(self)


class HawkesCore(MambaCore):
    """A Mamba core that in the paper's form runs in the stream's own time."""

    def __init__(self, config: MHPConfig) -> None:
        self.released = config.form == "released"
        super().__init__(**config.arguments_of(MambaCore), hold=not self.released)
        if not self.released:
            self.A_log = nn.Parameter(_initial_log_rates(self.d_inner, config.d_state))


class GapMixer(HawkesCore):
    def __init__(self, config: MHPConfig) -> None:
        super().__init__(config)
        self.x_proj = nn.Linear(self.d_inner, 2 * config.d_state, bias=False)

    def forward(self, u: Tensor, dt: Tensor) -> Tensor:
        x, z = self.widen(u)
        b, c = self.x_proj(x).chunk(2, dim=-1)
        return self.mix(x, z, dt[..., None], b, c)


class MHP(Stack):
    timed = True

    def __init__(self, config: MHPConfig) -> None:
        super().__init__(config)
        self.released = config.form == "released"

    def forward(self, x: Tensor, gap: Tensor | None = None) -> Tensor:
        assert gap is not None
        return super().forward(x, F.softplus(gap).clamp(1e-3, 1.0) if self.released else gap)


def _initial_log_rates(channels: int, d_state: int) -> Tensor:
    """Time scales from a fiftieth of a typical gap to about thirty, as no learned Δ spreads them.

    Channels differ more than the states within one, which share a scale when quantized.
    """
    within = torch.linspace(math.log(0.25), math.log(8), d_state)
    return log_uniform(channels, 1 / 8, 6).log()[:, None] + within


class Clamps(NamedTuple):
    """The released code's ranges. Its floor on Δ·A is left out: e⁻²⁰ is lost in float32."""

    logit: float
    scale: tuple[float, float]
    step: tuple[float, float]


CLAMPS: dict[Dataset, Clamps] = {
    "default": Clamps(10, (0.1, 10), (1e-6, 10)),
    "so": Clamps(15, (0.05, 15), (5e-7, 15)),
    "retweet": Clamps(12, (0.08, 12), (8e-7, 12)),
}


class AMHPConfig(MHPConfig):
    d_state: int = Field(16, ge=2)  # divided between the event and its time
    ablation_mode: Ablation = "full"
    # Only the released form has these two.
    dataset_type: Dataset = "default"
    dt_rank: PositiveInt | None = None

    @property
    def time_scaling(self) -> bool:
        return self.ablation_mode != "dual_channel_only"

    @property
    def dual_channel(self) -> bool:
        return self.ablation_mode != "time_scaling_only"

    def build_mixer(self) -> "AdaptiveCore":
        return ReleasedMixer(self) if self.form == "released" else PaperMixer(self)

    def build_layer(self) -> "AdaptiveLayer":
        return AdaptiveLayer(self)

    def build(self) -> "AMHP":
        return AMHP(self)


class AdaptiveCore(HawkesCore):
    """The parts of both forms. A mixer returns its output and the time scale that it chose."""

    def __init__(self, config: AMHPConfig, dt_rank: int = 0) -> None:
        super().__init__(config)
        self.time_scaling, self.dual_channel = config.time_scaling, config.dual_channel
        self.dt_rank, self.d_state = dt_rank, config.d_state
        selected = self.d_state if self.dual_channel else 2 * self.d_state  # C, or B and C
        self.x_proj = nn.Linear(self.d_inner, dt_rank + selected, bias=False)
        if self.time_scaling:
            self.gru = GRU(self.d_inner, self.d_inner)
            self.W_T_l = nn.Linear(self.d_inner, 1)
            nn.init.constant_(self.W_T_l.bias, math.log(math.e - 1))  # a scale of 1
        if self.dual_channel:
            event_states = 2 * self.d_state // 3
            self.W_c = nn.Linear(self.d_inner, event_states, bias=False)
            self.W_tau = nn.Linear(1, self.d_state - event_states, bias=False)
            self.B_0 = nn.Parameter(torch.ones(self.d_state))

    def dual_b(self, x: Tensor, time: Tensor) -> Tensor:
        # W_tau is applied as a plain product, so that time is never rounded like a matrix input.
        logits = torch.cat([self.W_c(x), time * self.W_tau.weight[:, 0]], dim=-1)
        return torch.sigmoid(logits) * self.B_0


class PaperMixer(AdaptiveCore):
    def forward(self, u: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        x, z = self.widen(u)
        scale = F.softplus(self.W_T_l(self.gru(x))) if self.time_scaling else torch.ones_like(gap)
        dt, selected = gap * scale, self.x_proj(x)
        b = self.dual_b(x, dt) if self.dual_channel else selected[..., : self.d_state]
        return self.mix(x, z, dt, b, selected[..., -self.d_state :]), scale


class ReleasedMixer(AdaptiveCore):
    def __init__(self, config: AMHPConfig) -> None:
        super().__init__(config, config.dt_rank or math.ceil(config.d_model / 16))
        self.clamps = CLAMPS[config.dataset_type]
        if not self.dual_channel:  # in this mode the data set changes only the step's range
            self.clamps = CLAMPS["default"]._replace(step=self.clamps.step)
        self.dt_proj = nn.Linear(self.dt_rank, self.d_inner)
        self.dt_proj.bias = nn.Parameter(initial_dt_bias(self.d_inner))
        self.previous_tau = Delay(role="exact")

    def forward(self, u: Tensor, elapsed: Tensor) -> tuple[Tensor, Tensor]:
        x, z = self.widen(u)
        scale = self._scale(x) if self.time_scaling else torch.ones_like(elapsed)
        tau, selected = elapsed * scale, self.x_proj(x)
        (tau_before,) = self.previous_tau(tau)
        low_rank, rest = selected[..., : self.dt_rank], selected[..., self.dt_rank :]
        dt = ((tau - tau_before) * F.softplus(self.dt_proj(low_rank))).clamp(*self.clamps.step)
        b = self.dual_b(x, tau) if self.dual_channel else rest[..., : self.d_state].sigmoid()
        return self.mix(x, z, dt, b, rest[..., -self.d_state :]), scale

    def _scale(self, x: Tensor) -> Tensor:
        logit = self.W_T_l(self.gru(x)).clamp(-self.clamps.logit, self.clamps.logit)
        return F.softplus(logit).clamp(*self.clamps.scale)


class AdaptiveLayer(Layer):
    def __init__(self, config: AMHPConfig) -> None:
        super().__init__(config)
        self.gate = nn.Parameter(torch.ones(())) if config.form == "released" else None

    def forward(self, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        y, scale = self.mixer(self.norm(x), time)
        return self.feed_forward(x + (y if self.gate is None else self.gate * y)), scale


class AMHP(Stack):
    timed = True

    def __init__(self, config: AMHPConfig) -> None:
        super().__init__(config)
        self.clock = RunningSum() if config.form == "released" else nn.Identity()

    def forward(self, x: Tensor, gap: Tensor | None = None) -> Tensor:
        return self.encode(x, self.clock(gap))[0]

    def encode(self, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden vectors and the last layer's time scale, from gaps or, if released, times."""
        for layer in self.layers:
            x, scale = layer(x, time[..., None])
        return self.norm_f(x), scale
