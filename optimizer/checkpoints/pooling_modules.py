"""Read the modules that sentence-transformers runs after the encoder: pooling, dense layers and normalization."""

from dataclasses import dataclass, field
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import msgspec
import numpy as np
import safetensors

from ..errors import Error, Unsupported, one_line
from .configs import Module, modules_of, pipeline_config
from .repository import Repository

# Ours for each of their modes, and the older flag for it. Several modes are concatenated in this order.
_MODES = {
    "cls": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("sqrt_mean", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "Sigmoid", "GELU", "SiLU")


@dataclass(frozen=True)
class Dense:
    weight: np.ndarray  # [in, out]
    bias: np.ndarray | None
    activation: str  # one of _ACTIVATIONS


@dataclass(frozen=True)
class LayerNorm:
    gamma: np.ndarray
    beta: np.ndarray


@dataclass(frozen=True)
class Normalize:
    """To unit length."""


@dataclass(frozen=True)
class Truncate:
    width: int


Step = Dense | LayerNorm | Normalize | Truncate


@dataclass(frozen=True)
class Head:
    modes: list[str]
    steps: list[Step] = field(default_factory=list)
    pools_prompt: bool = True


class _StepConfig(msgspec.Struct):
    activation_function: str = "torch.nn.modules.activation.Tanh"
    bias: bool = True
    use_residual: bool = False
    module_input_name: str = "sentence_embedding"
    module_output_name: str | None = None


def read_head(repository: Repository) -> Head:
    advice = "choose --pooling mean, cls, last or max"
    if not (modules := modules_of(repository)):
        raise Error(f"pooling auto follows a modules.json, and {repository} has none; {advice}")
    modules = [module for module in modules if module.kind != "Dropout"]
    for index, module in enumerate(modules):
        known = ("Transformer",) if index == 0 else ("Pooling",) if index == 1 else ("Dense", "LayerNorm", "Normalize")
        if module.kind not in known:
            raise Unsupported(f"{repository} has the module {module.type!r}, where trtfuse knows {', '.join(known)}")
    if len(modules) < 2:
        raise Unsupported(f"{repository} has no Pooling among its modules; {advice}")
    modes, pools_prompt = _pooling(repository, modules[1])
    steps = [_step(repository, module) for module in modules[2:]]
    if width := pipeline_config(repository).truncate_dim:
        steps.append(Truncate(width))
    return Head(modes, steps, pools_prompt)


def _pooling(repository: Repository, module: Module) -> tuple[list[str], bool]:
    if not repository.has(file := module.file("config.json")):
        raise Error(f"{repository} lacks {file}, which says how it pools")
    config = repository.read(file, dict[str, Any])
    flagged = [mode for mode, (_, flag) in _MODES.items() if config.get(flag)]
    given = config.get("pooling_mode") or flagged or "mean"
    modes = [str(mode) for mode in (given if isinstance(given, list) else [given])]
    flags = [flag for _, flag in _MODES.values()]
    unknown = [key for key, value in config.items() if key.startswith("pooling_mode_") and value and key not in flags]
    if unknown := unknown + [mode for mode in modes if mode not in _MODES]:
        raise Unsupported(f"{repository} pools by {unknown[0]!r}, where trtfuse knows {', '.join(_MODES)}")
    return [_MODES[mode][0] for mode in modes], bool(config.get("include_prompt", True))


def _step(repository: Repository, module: Module) -> Step:
    config, where = repository.read(module.file("config.json"), _StepConfig), f"the module {module.path!r}"
    if {config.module_input_name, config.module_output_name} - {"sentence_embedding", None}:
        raise Unsupported(f"{where} of {repository} works on something other than the sentence embedding")
    if module.kind == "Normalize":
        return Normalize()
    if module.kind == "LayerNorm":
        return LayerNorm(*_weights(repository, module, "norm.weight", "norm.bias"))
    activation = config.activation_function.rpartition(".")[2]
    if not config.activation_function.startswith("torch.nn.") or activation not in _ACTIVATIONS:
        raise Unsupported(f"{where} of {repository} has the unknown activation {config.activation_function!r}")
    if config.use_residual:
        raise Unsupported(f"{where} of {repository} has use_residual, which trtfuse does not apply")
    weight, *bias = _weights(repository, module, "linear.weight", *(["linear.bias"] if config.bias else []))
    return Dense(np.ascontiguousarray(weight.T), bias[0] if bias else None, activation)


def _weights(repository: Repository, module: Module, *names: str) -> list[np.ndarray]:
    if not repository.has(file := module.file("model.safetensors")):
        advice = "trtfuse loads no pickle, so save the model again with sentence-transformers"
        raise Unsupported(f"{repository} lacks {file}; {advice}")
    try:
        with safetensors.safe_open(repository.path(file), "numpy") as stored:
            return [stored.get_tensor(name).astype(np.float32) for name in names]
    except (safetensors.SafetensorError, OSError) as error:
        raise Error(f"cannot read {file} in {repository}: {one_line(error, 150)}") from None
