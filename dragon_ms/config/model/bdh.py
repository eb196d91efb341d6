"""`model.model_config`: the shape and mathematics of a BDH model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dragon_ms.config import dialects
from dragon_ms.config.loader.section import BadKey, Count, NonNegative, Positive, Section, spelled
from dragon_ms.config.model import low_bit
from dragon_ms.config.model.architecture import Architecture, LayerCount
from dragon_ms.config.model.combinations import check_features
from dragon_ms.config.model.connectors import AttentionResidual, BlockAttentionResidual, ConnectorName, HyperConnections
from dragon_ms.config.model.initialization import Initialization, initialization_without_table
from dragon_ms.config.model.low_bit import Quant, Rho
from dragon_ms.config.model.mamba import KEYS_OF_MEMORY, MambaSettings
from dragon_ms.config.model.transformer import TransformerSettings
from dragon_ms.config.model.variants import ClockedSlowMemory, FanoutSchedule, SummaryMemory, YNeuronRecurrence
from dragon_ms.errors import ConfigError

if TYPE_CHECKING:
    from dragon_ms.config.job import Config

MemorySystem = Literal[
    "linear_attention",
    "rwkv8_state_space",
    "mamba1_selective_scan",
    "mamba2_state_space_duality",
    "mamba3_state_space_duality",
]
NormKind = Literal["layer_norm", "rms_norm", "dynamic_tanh", "derf"]

_FIRST_ALPHA = {"dynamic_tanh": 0.5, "derf": 0.88622695}
_DEFAULT_MULTIPLIER = 4
_CONNECTORS = ("mhc", "attention_residual", "block_attention_residual")
_LAYER_FEATURES = ("y_neuron_recurrence", "clocked_slow_memory", "summary_memory", *_CONNECTORS)


class Normalization(Section):
    """The one norm that every layer shares."""

    kind: Annotated[NormKind, spelled(rmsnorm="rms_norm", dyt="dynamic_tanh")] = "layer_norm"
    """The function before gamma and beta."""
    eps: Annotated[NonNegative, AfterValidator(lambda eps: max(eps, 1e-8))] = 1e-5
    """Added under the root; at least 1e-8."""
    alpha_init: float = Field(default_factory=lambda given: _FIRST_ALPHA.get(given["kind"], 1.0))
    """First slope of `dynamic_tanh` (0.5) and `derf` (0.886)."""
    shift_init: float = 0.0
    """First shift of `derf`."""
    affine: bool = True
    """False drops gamma and beta, as Pathway's model does."""

    def unused(self) -> Iterator[str]:
        yield "eps" if self.kind in _FIRST_ALPHA else "alpha_init"
        if self.kind != "derf":
            yield "shift_init"


class SequenceKernel(Section, dialect=dialects.SEQUENCE_KERNEL):
    """The memory, given as a bare name or as a table."""

    memory_system: MemorySystem = "linear_attention"
    """What carries information from token to token."""
    executor: Literal["reference", "dense_score_short_context"] = "reference"
    """`reference` works in chunks; `dense_score_short_context` takes a whole call as one chunk."""

    @classmethod
    def prepare(cls, given: Any) -> Any:
        return {"memory_system": given} if isinstance(given, str) else given

    def as_written(self) -> str | dict[str, Any]:
        """The bare name where that says all."""
        return self.memory_system if self.executor == "reference" else self.to_mapping()

    @model_validator(mode="after")
    def _check_executor(self) -> "SequenceKernel":
        if self.executor != "reference" and self.memory_system != "linear_attention":
            raise BadKey("executor", f"{self.executor} exists only for linear_attention, not {self.memory_system}")
        return self


class BDHSettings(Architecture, dialect=dialects.BDH):
    """A BDH model."""

    rivals = (("latent_total", "mlp_internal_dim_multiplier"),)
    execution_keys = (
        *Architecture.execution_keys,
        *("sequence_kernel.executor", "mamba.chunk_size", "mlp_internal_dim_multiplier", "quant.inference_mode"),
    )

    model_type: Literal["bdh"] = "bdh"
    """The architecture."""
    n_layer: LayerCount = 6
    """How often the one shared layer is applied."""
    n_embd: Count = 256
    """Width of the residual stream."""
    n_head: Count = 4
    """Heads; each has its own neurons and memory."""
    mlp_internal_dim_multiplier: Count | None = None
    """Neurons as a multiple of `n_embd`; another way to give `latent_total`."""
    latent_total: Count = Field(
        default_factory=lambda given: given["n_embd"] * (given["mlp_internal_dim_multiplier"] or _DEFAULT_MULTIPLIER)
    )
    """Neurons in all heads together: a multiple of `n_embd` and of `n_head`. Unset: 4 x `n_embd`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Dropout rate on the gated neurons."""
    relu_threshold: float = 0.0
    """Subtracted before both ReLUs."""
    rotary_embedding: Literal["rope", "pope", "alibi"] = "alibi"
    """How linear attention sees position: a rotation, a polar embedding, or a decay."""
    rope_theta: Positive = 65536.0
    """Base of the `rope` and `pope` frequencies."""
    alibi_slopes: tuple[NonNegative, ...] | None = None
    """Each head's log-decay a token. With `rope` or `pope` the memory then rotates and decays."""
    normalization: Normalization = Field(default_factory=Normalization)
    """The shared norm."""
    initialization: Initialization = Field(default_factory=initialization_without_table)
    """The first weights. Without this table: `simple_normal`, `depth_scaled` and `heavy_tailed_log_normal`."""
    sequence_kernel: SequenceKernel = Field(default_factory=SequenceKernel)
    """The memory."""
    mamba: MambaSettings = Field(default_factory=MambaSettings)
    """Settings of the Mamba memories."""
    latent_fanout_schedule: FanoutSchedule | None = None
    """Gives the earlier layers fewer neurons. Unset: every layer uses all."""
    rollout_fast_steps_per_slow_step: Literal[1, 2, 4, 8, 16] = 1
    """How often each token passes through the whole stack; the last pass gives the logits."""
    y_neuron_recurrence: YNeuronRecurrence = Field(default_factory=YNeuronRecurrence)
    """A recurrence from y to later tokens' x."""
    clocked_slow_memory: ClockedSlowMemory = Field(default_factory=ClockedSlowMemory)
    """Layers that run once a window."""
    summary_memory: SummaryMemory = Field(default_factory=SummaryMemory)
    """A running mean of past windows."""
    residual_connector: ConnectorName = "vanilla"
    """What stands between the layers; any but `vanilla` needs its table, with `enabled: true`."""
    mhc: HyperConnections = Field(default_factory=HyperConnections)
    """Hyper-connections."""
    attention_residual: AttentionResidual = Field(default_factory=AttentionResidual)
    """Attention over the earlier layers."""
    block_attention_residual: BlockAttentionResidual = Field(default_factory=BlockAttentionResidual)
    """Attention over blocks of the earlier layers."""
    quant: Quant = Field(default_factory=Quant)
    """Low-bit weights and activations."""
    rho: Rho = Field(default_factory=Rho)
    """How the memory is stored between calls."""

    @property
    def latent_per_head(self) -> int:
        return self.latent_total // self.n_head

    @property
    def fast_steps(self) -> int:
        return self.rollout_fast_steps_per_slow_step

    @property
    def latent_totals(self) -> tuple[int, ...]:
        """The neurons that each layer uses."""
        if self.latent_fanout_schedule is None:
            return (self.latent_total,) * self.n_layer
        return self.latent_fanout_schedule.totals(self.n_layer, self.latent_total, math.lcm(self.n_embd, self.n_head))

    @property
    def variants(self) -> tuple[str, ...]:
        """The keys that make this more than the plain model."""
        active = {
            "latent_fanout_schedule": self.latent_fanout_schedule is not None,
            "rollout_fast_steps_per_slow_step": self.fast_steps > 1,
            **{name: self.has(name, self.n_layer - 1) for name in _LAYER_FEATURES},
            "quant": self.quant.enable,
            "rho": self.rho.is_lossy,
        }
        return tuple(name for name in active if active[name])

    @property
    def inner_width(self) -> int:
        return self.latent_total

    @property
    def layers_read_tokens(self) -> bool:
        return bool(self.summary_memory.write_trigger_token_ids)

    @property
    def most_copies(self) -> tuple[int, int]:
        return max(map(self.views, range(self.n_layer))), self.fast_steps

    @property
    def has_default_memory(self) -> bool:
        return self.sequence_kernel == SequenceKernel()

    def describe(self) -> str:
        return f"{super().describe()}, {self.latent_total:,} neurons, {self.sequence_kernel.memory_system}"

    def without_dropout(self) -> "BDHSettings":
        return self.replace(dropout=0)

    def check_job(self, config: "Config") -> None:
        low_bit.check_job(config)

    def split_faults(self, ways: int, by_heads: bool) -> Iterator[str]:
        if by_heads:
            if self.n_head % ways:
                yield f"n_head {self.n_head} does not divide by model_parallel {ways}."
        elif self.latent_per_head % ways:
            yield f"A head's {self.latent_per_head} neurons do not divide by model_parallel {ways}."
        elif self.rotary_embedding == "rope" and self.latent_per_head // ways % 2:
            yield f"model_parallel {ways} would split RoPE's pairs among a head's {self.latent_per_head} neurons."

    def has(self, feature: str, layer: int) -> bool:
        """Whether the extra memory or the connector of this name acts in a layer."""
        return layer in getattr(self, feature).layers(self.n_layer)

    def views(self, layer: int) -> int:
        """The rows that a layer makes of each row of the batch."""
        return self.mhc.views if self.has("mhc", layer) else 1

    def of_layer(self, layer: int) -> "BDHSettings":
        """The settings as a layer's block sees them: its own neurons, and its own tokens in a sample."""
        length = self.seq_length * self.fast_steps
        if self.has("clocked_slow_memory", layer):
            length = math.ceil(self.seq_length / self.clocked_slow_memory.chunk_tokens)
        return self.model_copy(update={"latent_total": self.latent_totals[layer], "seq_length": length})

    def with_trigger(self, encode: Callable[[str], Sequence[int]]) -> "BDHSettings":
        """A copy in which `summary_memory.write_trigger_text` has its token ids, without BOS and EOS."""
        summary = self.summary_memory
        if not (summary.enabled and summary.write_trigger_text):
            return self
        token_ids = tuple(map(int, encode(summary.write_trigger_text)))
        if not token_ids:
            raise ConfigError(f"summary_memory.write_trigger_text {summary.write_trigger_text!r} gives no tokens.")
        return self.replace(summary_memory=summary.replace(write_trigger_token_ids=token_ids))

    @classmethod
    def prepare(cls, given: Any) -> Any:
        # Checked first: another architecture's keys would otherwise be reported one by one as unknown.
        if isinstance(given, dict) and given.get("model_type", "bdh") != "bdh":
            raise BadKey("model_type", f"is {given['model_type']!r}, which is not supported; choose bdh or telechat3")
        if isinstance(given, dict):
            dialects.check_names_bdh(given)
        return given

    @model_validator(mode="after")
    def _check_sizes(self) -> "BDHSettings":
        neurons, multiplier = self.latent_total, self.mlp_internal_dim_multiplier
        if multiplier and multiplier * self.n_embd != neurons:
            product = f"mlp_internal_dim_multiplier x n_embd is {multiplier * self.n_embd}"
            raise BadKey("latent_total", f"is {neurons}, but {product}; keep one of the two keys")
        if neurons % self.n_embd:
            quantum = math.lcm(self.n_embd, self.n_head * (2 if self.rotary_embedding == "rope" else 1))
            above = (neurons // quantum + 1) * quantum
            raise BadKey("latent_total", f"is {neurons}, not a multiple of n_embd ({self.n_embd}); the next is {above}")
        if neurons % self.n_head:
            raise BadKey("n_head", f"is {self.n_head}, which does not divide the {neurons} neurons (latent_total)")
        if self.sequence_kernel.memory_system == "linear_attention":
            if self.rotary_embedding == "rope" and self.latent_per_head % 2:
                raise BadKey("latent_total", f"gives a head {self.latent_per_head} neurons, but rope rotates pairs")
            if self.alibi_slopes is not None and len(self.alibi_slopes) != self.n_head:
                raise BadKey("alibi_slopes", f"has {len(self.alibi_slopes)} values, but n_head is {self.n_head}")
        self.mamba.check_fit(self.sequence_kernel.memory_system, self.n_embd)
        low_bit.check_model(self)
        return self

    @model_validator(mode="after")
    def _check_fanout(self) -> "BDHSettings":
        if self.latent_fanout_schedule is None:
            return self
        (key, total), quantum = self.latent_fanout_schedule.smallest, math.lcm(self.n_embd, self.n_head)
        key = f"latent_fanout_schedule.{key}"
        if total > self.latent_total:
            raise BadKey(key, f"is {total}, more than the model's {self.latent_total} neurons (latent_total)")
        if total % quantum:
            raise BadKey(key, f"is {total}, not a multiple of {quantum}, which both n_embd and n_head divide")
        rotates = self.sequence_kernel.memory_system == "linear_attention" and self.rotary_embedding == "rope"
        if rotates and (odd := [total // self.n_head for total in self.latent_totals if total // self.n_head % 2]):
            raise BadKey(key, f"gives a layer {odd[0]} neurons a head, but rope rotates pairs")
        return self

    @model_validator(mode="after")
    def _check_variants(self) -> "BDHSettings":
        chosen = self.residual_connector
        for name in _CONNECTORS:
            table = getattr(self, name)
            if name == chosen and not table.enabled:
                raise BadKey("residual_connector", f"is {name}, which needs its table: add {name}: {{enabled: true}}")
            if name != chosen and table.enabled:
                raise BadKey(f"{name}.enabled", f"is true, but residual_connector is {chosen}; set that to {name}")
            if table.enabled and name != "mhc" and self.n_embd % table.heads(self.n_embd):
                raise BadKey(f"{name}.num_heads", f"is {table.num_heads}, which does not divide n_embd ({self.n_embd})")
        trigger = self.summary_memory.write_trigger_token_ids
        if trigger and self.vocab_size and max(trigger) >= self.vocab_size:
            problem = f"holds {max(trigger)}, which is outside the vocabulary of {self.vocab_size}"
            raise BadKey("summary_memory.write_trigger_token_ids", problem)
        check_features(self.variants)
        return self

    def unused(self) -> Iterator[str]:
        memory = self.sequence_kernel.memory_system
        if memory != "linear_attention":
            yield from ("rotary_embedding", "rope_theta", "alibi_slopes")
        elif self.rotary_embedding == "alibi":
            yield "rope_theta"
        if self.initialization.firing_targets.kind != "disabled":
            yield "relu_threshold"
        yield from (f"mamba.{key}" for key in MambaSettings.model_fields if key not in KEYS_OF_MEMORY.get(memory, ()))

    def _idle_keys(self) -> set[str]:
        keys = {*self.unused(), *(f"{name}.{key}" for name in _LAYER_FEATURES for key in getattr(self, name).unused())}
        if self.summary_memory.write_trigger_text:  # its ids are filled in only once there is a tokenizer
            keys.add("summary_memory.write_trigger_token_ids")
        return keys


def architecture_of(given: Any) -> type[Architecture]:
    """The settings' class for a `model_config` table. BDH's reports a `model_type` that is unknown."""
    kind = given.get("model_type") if isinstance(given, Mapping) else getattr(given, "model_type", None)
    return TransformerSettings if kind == "telechat3" else BDHSettings


AnySettings = Annotated[
    BDHSettings | TransformerSettings, BeforeValidator(lambda given: architecture_of(given).model_validate(given))
]


class ModelSection(Section, dialect=dialects.MODEL):
    """MindFormers' wrapper around the model's settings."""

    settings: AnySettings = Field(default_factory=BDHSettings, alias="model_config")
    """The model."""
