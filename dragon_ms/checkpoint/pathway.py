"""To and from the `state_dict` of Pathway's BDH, as a safetensors or a PyTorch file."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dragon_ms.checkpoint.durable import new_output
from dragon_ms.checkpoint.stored_model import FREQUENCIES, StoredModel
from dragon_ms.checkpoint.tensor_file import open_tensors, write_tensors
from dragon_ms.checkpoint.tensors import LazyTensor, TensorInfo, stored_whole
from dragon_ms.config import ModelSettings
from dragon_ms.config.explain import validate
from dragon_ms.errors import CheckpointError, ConfigError
from dragon_ms.model.init import initial_weight

PATHWAY_NAME = {
    "embed": "embed.weight",
    "encoder": "encoder",
    "encoder_v": "encoder_v",
    "decoder": "decoder",
    "lm_head": "lm_head",
    FREQUENCIES: "attn.freqs",
}
TORCH_SUFFIXES = (".pt", ".pth", ".bin")
_WRAPPER_PREFIXES = ("_orig_mod.", "module.")  # added by torch.compile and DistributedDataParallel
_SAFE_TORCH = (2, 6)  # before it, a crafted file runs code in spite of weights_only (CVE-2025-32434)
_PATHWAY_MATHEMATICS = {
    "rotary_embedding": "rope",
    "normalization": {"affine": False},
    "initialization": {"kind": "simple_normal", "residual_scaling": {"kind": "disabled"}},
}


def read_pathway(path: Path, n_layer: int | None = None) -> StoredModel:
    """Pathway's weights as a model without a tokenizer. Its layers share weights, so only `n_layer` tells the depth."""
    if not path.is_file():
        raise CheckpointError(f"{path} is not a file. Name Pathway's state_dict, as .safetensors or .pt.")
    stored, metadata = (_load_with_torch(path), {}) if path.suffix in TORCH_SUFFIXES else open_tensors(path)
    our_name = {theirs: ours for ours, theirs in PATHWAY_NAME.items()}
    tensors = {our_name.get(_unwrapped(name), _unwrapped(name)): tensor for name, tensor in stored.items()}
    settings = _settings_of(path, tensors, _stated_config(metadata), n_layer)

    frequencies = tensors.get(FREQUENCIES)
    if frequencies is None or frequencies.info.dtype in ("float16", "bfloat16"):
        tensors[FREQUENCIES] = LazyTensor.of(_exact_frequencies(settings, frequencies))
    else:
        tensors[FREQUENCIES] = LazyTensor.of(frequencies.load().reshape(-1))
    return StoredModel(path, settings, stored_whole(path, tensors))


def write_pathway(model: StoredModel, path: Path, dtype: str = "float32") -> None:
    """Writes a `state_dict` that Pathway's model loads, or refuses where it would compute something else."""
    if obstacles := list(_obstacles(model)):
        raise CheckpointError(f"Pathway's model cannot hold {model.path}, which has {'; '.join(obstacles)}.")
    if path.suffix not in (".safetensors", *TORCH_SUFFIXES):
        raise CheckpointError(f"{path} must end in .safetensors or .pt, since Pathway's state_dict is one file.")
    settings, weights = model.settings, model.lazy_weights(dtype)
    tensors = {theirs: weights[ours] for ours, theirs in PATHWAY_NAME.items()}
    tensors[PATHWAY_NAME[FREQUENCIES]] = LazyTensor.of(weights[FREQUENCIES].load().reshape(1, 1, 1, -1))
    config = {key: getattr(settings, key) for key in ("n_layer", "n_embd", "n_head", "dropout", "vocab_size")}
    config["mlp_internal_dim_multiplier"] = settings.inner_width // settings.n_embd
    with new_output(path) as staged:
        if path.suffix in TORCH_SUFFIXES:
            _save_with_torch(staged, tensors, _torch(path))
        else:
            write_tensors(staged, tensors, {"format": "pt", "config": json.dumps(config)})


def _unwrapped(name: str) -> str:
    while name.startswith(_WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name


def _stated_config(metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        config = json.loads(metadata.get("config", "{}"))
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}


def _settings_of(
    path: Path, tensors: Mapping[str, LazyTensor], stated: dict[str, Any], n_layer: int | None
) -> ModelSettings:
    embed, encoder = (tensors[name].info.shape if name in tensors else () for name in ("embed", "encoder"))
    if (len(embed), len(encoder)) != (2, 3):
        raise CheckpointError(
            f"{path} is not Pathway's state_dict, which has embed.weight [V, D] and encoder [H, D, N]. "
            f"It holds: {', '.join(list(tensors)[:8]) or 'nothing'}."
        )
    if n_layer is None and "n_layer" not in stated:
        raise CheckpointError(f"{path} does not say how many layers share its weights. Add --n_layer L.")
    heads, width, neurons = encoder
    sizes = {"n_embd": width, "n_head": heads, "latent_total": heads * neurons, "vocab_size": embed[0]}
    choices = {"n_layer": stated["n_layer"] if n_layer is None else n_layer, "dropout": stated.get("dropout", 0.1)}
    try:
        return validate(ModelSettings, sizes | choices | _PATHWAY_MATHEMATICS)
    except ConfigError as error:
        raise CheckpointError(f"{path} cannot be imported: {error}") from error


def _exact_frequencies(settings: ModelSettings, rounded: LazyTensor | None) -> np.ndarray:
    """Pathway's formula, in place of frequencies that are absent, or that were rounded with the other weights."""
    exact = np.asarray(initial_weight(settings, FREQUENCIES, 0), np.float32)
    if rounded is None:
        return exact
    stored = rounded.load().astype(np.float32).reshape(-1)
    is_the_formula = stored.shape == exact.shape and np.allclose(stored, exact, rtol=2**-7, atol=2**-24)
    return exact if is_the_formula else stored


def _obstacles(model: StoredModel) -> Iterator[str]:
    settings = model.settings
    if not isinstance(settings, ModelSettings):
        yield f"the architecture {settings.model_type}"
        return
    norm, firing = settings.normalization, settings.initialization.firing_targets.kind
    if settings.sequence_kernel.memory_system != "linear_attention":
        yield f"the memory {settings.sequence_kernel.memory_system}"
    elif settings.rotary_embedding != "rope":
        yield f"rotary_embedding {settings.rotary_embedding}, not rope"
    elif any(settings.alibi_slopes or ()):
        yield "a decaying memory (alibi_slopes)"
    if (norm.kind, norm.eps) != ("layer_norm", 1e-5):
        yield f"the norm {norm.kind} with eps {norm.eps:g}, not layer_norm with 1e-05"
    if norm.affine and ((model.read("norm.gamma") != 1).any() or model.read("norm.beta").any()):
        yield "trained norm gains (normalization.affine)"
    if settings.relu_threshold or firing != "disabled":
        yield "ReLU thresholds"
    yield from (f"the variant {name}" for name in settings.variants)


def _torch(path: Path) -> Any:
    try:
        import torch
    except ImportError as error:
        raise CheckpointError(f"{path} needs PyTorch: `pip install torch`, or use a .safetensors file.") from error
    return torch


def _load_with_torch(path: Path) -> dict[str, LazyTensor]:
    torch = _torch(path)
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _SAFE_TORCH:
        needed = ".".join(map(str, _SAFE_TORCH))
        raise CheckpointError(
            f"{path} is not read, because PyTorch {torch.__version__} may run code from it. "
            f"Upgrade with `pip install 'torch>={needed}'`, or use a .safetensors file."
        )
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)  # runs no code from the file
    except Exception as error:  # a damaged file raises whatever its unpickler meets
        raise CheckpointError(f"{path} is damaged, or holds more than tensors. Save model.state_dict().") from error
    for wrapper in ("model", "state_dict", "model_state_dict"):
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise CheckpointError(f"{path} does not hold a state_dict. Save model.state_dict().")

    def lazy(tensor: Any) -> LazyTensor:
        info = TensorInfo(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        return LazyTensor(info, lambda: tensor.detach().float().numpy().astype(info.numpy_dtype))

    return {str(name): lazy(tensor) for name, tensor in state.items()}


def _save_with_torch(path: Path, tensors: Mapping[str, LazyTensor], torch: Any) -> None:
    state = {
        name: torch.from_numpy(tensor.load().astype(np.float32)).to(getattr(torch, tensor.info.dtype))
        for name, tensor in tensors.items()
    }
    with path.open("wb") as file:
        torch.save(state, file)
