"""The child process that exports a checkpoint with `torch.onnx.export`. It reports in JSON Lines on stdout.

It runs only the classes of `transformers` itself, on local safetensors files.
"""

import inspect
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ..errors import Error, one_line
from ..onnx_model.cpu_runner import GraphRunner
from ..onnx_model.light_model import LightModel
from ..onnx_model.read import read_model

_OPSET = 18  # at 23, the exporter writes a RotaryEmbedding that ONNX Runtime refuses above batch 1
_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_OUTPUTS = {"": ("last_hidden_state",), "QuestionAnswering": ("start_logits", "end_logits")}
_TOLERANCE = 1e-3  # of an output's range. Two fp32 runtimes differ by up to a tenth of this in a deep model.


class _Positional(torch.nn.Module):
    def __init__(self, model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = self.model(**dict(zip(self.inputs, values)), return_dict=True)
        return tuple(found[name] for name in self.outputs)


def export(checkpoint: str, head: str, overrides: dict[str, Any], output: str, step: Callable[[str], None]) -> None:
    config = _config(checkpoint, overrides)
    tokenizer = _save_tokenizer(checkpoint, Path(output))
    failure = None
    for attention in ("sdpa", "eager"):  # named, since a config may ask for a kernel from the hub
        step("Loading the checkpoint")
        try:
            model = _load(checkpoint, config, head, attention)
            module = _Positional(model, _inputs(model, tokenizer), _OUTPUTS.get(head, ("logits",))).eval()
            step("Exporting to ONNX")
            graph = _to_onnx(module)
        except Error:
            raise
        except Exception as error:  # not every model has SDPA, or exports with it
            failure = error
            continue
        step("Comparing the export with PyTorch")
        _require_same_outputs(module, graph)
        graph.save(Path(output, "model.onnx"))
        return
    raise Error(one_line((failure and failure.__cause__) or failure, 300))


def _config(checkpoint: str, overrides: dict[str, Any]) -> Any:
    stored, _ = transformers.PretrainedConfig.get_config_dict(checkpoint, local_files_only=True)
    is_known = all(hasattr(transformers, name) for name in stored.get("architectures") or ())
    if stored.get("auto_map") and not (is_known and stored.get("model_type") in transformers.CONFIG_MAPPING):
        raise Error("it needs its own code, which trtfuse never runs; export it to ONNX yourself, and give that file")
    config = transformers.AutoConfig.from_pretrained(checkpoint, **overrides | _LOCAL)
    config.use_cache = False
    return config


def _save_tokenizer(checkpoint: str, output: Path) -> Any:
    """As `transformers` sets it up, which may differ from the repository's tokenizer.json, or stand in for one."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, **_LOCAL)
    except Exception as error:  # the model is of use without one
        print(f"no tokenizer: {one_line(error)}", file=sys.stderr)
        return None
    # Given no vocabulary file, transformers makes up a tokenizer that has only special tokens.
    files = {"tokenizer.json", *tokenizer.vocab_files_names.values()}
    if not tokenizer.is_fast or not any(Path(checkpoint, name).is_file() for name in files):
        return None
    tokenizer.backend_tokenizer.save(str(output / "tokenizer.json"), pretty=False)
    keys = ("model_max_length", "pad_token", "padding_side", "truncation_side")
    (output / "tokenizer_config.json").write_text(json.dumps({key: getattr(tokenizer, key) for key in keys}))
    return tokenizer


def _load(checkpoint: str, config: Any, head: str, attention: str) -> Any:
    loader = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    if not head and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        loader = transformers.AutoModelForTextEncoding  # it has no decoder, which such a checkpoint may lack
    model, loaded = loader.from_pretrained(
        checkpoint,
        config=config,
        attn_implementation=attention,
        use_safetensors=True,
        output_loading_info=True,
        **_LOCAL,
        **{"dtype" if hasattr(config, "dtype") else "torch_dtype": torch.float32},
    )
    # transformers fills what is missing with random numbers. An encoder's output reads no pooler and no decoder.
    unread = () if head else ("pooler.", "decoder.")
    if missing := sorted(name for name in loaded["missing_keys"] if not name.startswith(unread)):
        raise Error(f"the checkpoint lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}")
    if model.main_input_name != "input_ids":
        raise Error(f"it takes {model.main_input_name}, and only text models are exported; give an ONNX file of it")
    return model.get_encoder() if not head and hasattr(model, "decoder") else model


def _inputs(model: Any, tokenizer: Any) -> list[str]:
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    gets_types = "token_type_ids" in tokenizer.model_input_names if tokenizer else True
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    return ["input_ids", "attention_mask", *(["token_type_ids"] if has_types and gets_types and takes_types else [])]


def _example(module: _Positional, lengths: Sequence[int]) -> dict[str, np.ndarray]:
    """A right-padded batch. Each row ends as a tokenizer would end it, since some heads look for that token."""
    config, columns, ends = module.model.config, np.arange(max(lengths)), np.array(lengths)[:, None]
    rows = module.model.get_input_embeddings().weight.shape[0]
    ids = np.random.default_rng(0).integers(rows // 4, rows // 2, (len(lengths), max(lengths)))
    if isinstance(end := getattr(config, "eos_token_id", None), int) and 0 <= end < rows:
        ids = np.where(columns == ends - 1, end, ids)
    ids = np.where(columns < ends, ids, max(0, getattr(config, "pad_token_id", None) or 0))
    values = {"input_ids": ids, "attention_mask": columns < ends, "token_type_ids": columns >= ends // 2}
    return {name: values[name].astype(np.int64) for name in module.inputs}


def _to_onnx(module: _Positional) -> LightModel:
    program = torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, _example(module, [9, 7]).values())),
        input_names=list(module.inputs),
        output_names=list(module.outputs),
        dynamic_shapes=(tuple({0: "batch", 1: "seq"} for _ in module.inputs),),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    return read_model(program)


def _require_same_outputs(module: _Positional, graph: LightModel) -> None:
    """Verification starts from the export, so a branch that tracing has frozen would otherwise go unseen."""
    positions = getattr(module.model.config, "max_position_embeddings", 0)
    longest = min(300, positions - 2) if positions > 2 else 300
    runner = GraphRunner(graph)
    for lengths in ([min(13, longest), 4, 2], [longest]):
        feed = _example(module, lengths)
        with torch.inference_mode():
            wanted = module(*map(torch.from_numpy, feed.values()))
        found, real = runner.run(feed), feed["attention_mask"] == 1
        for name, tensor in zip(module.outputs, wanted):
            want, got = (x[real] if x.shape[:2] == real.shape else x for x in (tensor.numpy(), found[name]))
            if not (error := abs(got - want).max() / max(abs(want).max(), 1e-6)) <= _TOLERANCE:
                raise Error(f"the export's {name} differs from PyTorch's by {error:.2g} of its range")


def main() -> None:
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print goes to the log

    def report(**message: str) -> None:
        print(json.dumps(message), file=reports, flush=True)

    try:
        export(**json.loads(sys.argv[1]), step=lambda name: report(step=name))
    except Exception as error:
        report(error=one_line(error, 300))
        raise


if __name__ == "__main__":
    main()
