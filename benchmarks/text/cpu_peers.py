"""Other CPU runtimes as embedders of a checkpoint with mean pooling, each set up as its own guide advises."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from trtfuse.runtime.cpu.integer_products import is_exact_for_any_weight

BATCH = 32
# An export whose attention ONNX Runtime's optimizer fuses. It does not fuse that of a current `transformers`.
PUBLISHED_EXPORTS = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}

Embed = Callable[[Sequence[str]], np.ndarray]
Encoder = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from padded ids and their mask to the token states


class CannotRun(Exception):
    """The peer does not support the model."""


def embedder(encoder: Encoder, model: str, max_length: int) -> Embed:
    """Tokenize, run batches of like lengths, take the mean over the tokens and normalize it."""
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    pad_id = tokenizer.padding["pad_id"] if tokenizer.padding else 0
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length)

    def embed(texts: Sequence[str]) -> np.ndarray:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(row) for row in rows])
        sums = []
        for start in range(0, len(rows), BATCH):
            batch = [rows[index] for index in order[start : start + BATCH]]
            ids = np.full((len(batch), len(batch[-1])), pad_id, np.int64)
            mask = np.zeros_like(ids)
            for line, row in enumerate(batch):
                ids[line, : len(row)], mask[line, : len(row)] = row, 1
            sums.append((mask[:, None, :].astype(np.float32) @ encoder(ids, mask))[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def onnx_file(model: str, folder: Path) -> Path:
    """A plain export of the checkpoint's encoder."""
    if model in PUBLISHED_EXPORTS:
        return Path(hf_hub_download(PUBLISHED_EXPORTS[model], "onnx/model.onnx"))
    if (path := folder / "plain.onnx").exists():
        return path
    import torch
    import transformers

    class States(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = transformers.AutoModel.from_pretrained(model, attn_implementation="eager")

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            return self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state

    example = torch.full((2, 8), 100), torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
    inputs, outputs = ["input_ids", "attention_mask"], ["last_hidden_state"]
    axes = {name: {0: "batch", 1: "seq"} for name in inputs + outputs}
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": inputs, "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(States().eval(), example, path, dynamo=False, opset_version=17, **names)
    return path


def _feed(names: Sequence[str], ids: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
    values = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return {name: values[name] for name in names}


def onnxruntime_encoder(model: str, folder: Path, threads: int, int8: bool) -> Encoder:
    """Its transformer optimizer, and then for INT8 its dynamic quantization, in 7 bits where 8 would saturate."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    if not (path := folder / "optimized.onnx").exists():
        optimize_model(str(onnx_file(model, folder)), model_type="bert").save_model_to_file(str(path))
    if int8:
        optimized, path = path, folder / "quantized.onnx"
        if not path.exists():
            extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            saturates = not is_exact_for_any_weight()
            quantize_dynamic(optimized, path, per_channel=True, reduce_range=saturates, extra_options=extra)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda ids, mask: session.run(["last_hidden_state"], _feed(names, ids, mask))[0]


def openvino_encoder(model: str, folder: Path, threads: int) -> Encoder:
    """It is held to fp32, since it would choose bf16 on a CPU that has that."""
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = openvino.Core().compile_model(onnx_file(model, folder), "CPU", settings)
    request, names = compiled.create_infer_request(), [given.any_name for given in compiled.inputs]
    return lambda ids, mask: request.infer(_feed(names, ids, mask), share_inputs=True, share_outputs=True)[0]


def ctranslate2_encoder(model: str, folder: Path, threads: int, int8: bool) -> Encoder:
    import ctranslate2

    if not (path := folder / "ctranslate2").exists():
        try:
            ctranslate2.converters.TransformersConverter(model).convert(str(path))
        except ValueError as error:
            raise CannotRun(str(error).split(" (supported")[0]) from None
    encoder = ctranslate2.Encoder(str(path), compute_type="int8" if int8 else "float32", intra_threads=threads)

    def encode(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        rows = [row[:length].tolist() for row, length in zip(ids, mask.sum(1))]
        return np.asarray(encoder.forward_batch(rows).last_hidden_state)

    return encode
