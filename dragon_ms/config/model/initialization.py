"""`model_config.initialization`: how the first weights are drawn."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from dragon_ms.config.loader.section import Count, Fraction, NonNegative, Positive, Section

Rate = Annotated[float, Field(gt=0, lt=1)]


class ResidualScaling(Section):
    """A factor on both encoders and the decoder."""

    kind: Literal["family_default", "disabled", "depth_scaled"] = "family_default"
    """`depth_scaled` divides by the root of the depth; `family_default` does so under `near_critical` and
    `headwise_semi_orthogonal` only."""
    gain: Positive = 1.0
    """Multiplies the factor, whatever its kind."""


class NeuronGains(Section):
    """A random factor on each neuron's weights."""

    kind: Literal["iid", "heavy_tailed_log_normal"] = "iid"
    """`iid` leaves every gain at 1."""
    log_sigma: NonNegative = 0.75
    """Standard deviation of the gains' logarithm."""
    max_gain: Positive = 4.0
    """Cap on a gain, before the gains are scaled to a root mean square of 1."""

    def unused(self) -> Iterable[str]:
        return ("log_sigma", "max_gain") if self.kind == "iid" else ()


class TopologyPrior(Section):
    """A mask that favours weights within communities of neurons."""

    kind: Literal["iid", "modular_bridges"] = "iid"
    """`iid` applies no mask."""
    community_count: Count = 4
    """Number of communities."""
    bridge_fraction: Fraction = 0.05
    """Share of neurons that belong to no community."""
    intra_community_gain: Positive = 1.5
    """Factor on weights within a community."""
    inter_community_gain: Positive = 0.5
    """Factor on weights between communities."""
    bridge_gain: Positive = 1.0
    """Factor on a bridge neuron's weights."""

    def unused(self) -> Iterable[str]:
        if self.kind == "iid":
            return [key for key in type(self).model_fields if key != "kind"]
        return () if self.bridge_fraction else ("bridge_gain",)


class FiringTargets(Section):
    """The fixed thresholds of the two ReLUs. Any kind but `disabled` replaces `relu_threshold`."""

    kind: Literal["disabled", "gaussian_estimate", "explicit_thresholds"] = "disabled"
    """`gaussian_estimate` derives the thresholds from the target rates."""
    x_target: Rate = 0.15
    """Share of x that should fire at the start."""
    y_target: Rate = 0.05
    """Share of the gate that should fire at the start."""
    x_threshold: float = 0.0
    """Threshold of x under `explicit_thresholds`."""
    y_threshold: float = 0.0
    """Threshold of the gate under `explicit_thresholds`."""

    def unused(self) -> Iterable[str]:
        if self.kind != "gaussian_estimate":
            yield from ("x_target", "y_target")
        if self.kind != "explicit_thresholds":
            yield from ("x_threshold", "y_threshold")


class Initialization(Section):
    """Weight = base draw x depth factor x neuron gain x topology mask."""

    kind: Literal["simple_normal", "near_critical", "he_glorot", "headwise_semi_orthogonal"] = "near_critical"
    """The base draw."""
    simple_normal_std: Positive = 0.02
    """Standard deviation under `simple_normal`."""
    residual_scaling: ResidualScaling = Field(default_factory=ResidualScaling)
    """The depth factor."""
    neuron_gains: NeuronGains = Field(default_factory=NeuronGains)
    """The neuron gains."""
    topology_prior: TopologyPrior = Field(default_factory=TopologyPrior)
    """The topology mask."""
    firing_targets: FiringTargets = Field(default_factory=FiringTargets)
    """The ReLU thresholds."""

    def unused(self) -> Iterable[str]:
        return () if self.kind == "simple_normal" else ("simple_normal_std",)


def initialization_without_table() -> Initialization:
    """The defaults without an `initialization` table. As in burn_dragon, they differ from an empty table's."""
    return Initialization(
        kind="simple_normal",
        residual_scaling=ResidualScaling(kind="depth_scaled"),
        neuron_gains=NeuronGains(kind="heavy_tailed_log_normal"),
    )
