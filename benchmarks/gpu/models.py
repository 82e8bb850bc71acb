"""Whole models in fp16: our kernels without TensorRT, beside `transformers` with SDPA under `torch.compile`.

Both run as CUDA graphs on inputs that are on the GPU already. The peer is compiled a layer at a time, which keeps
its compile time in bounds, and gets no mask when there is no padding, which lets it use flash attention.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import trtfuse
from benchmarks.encoder import Config, encoder, random_weights
from benchmarks.gpu.race import Call, compiled, race, speedup
from benchmarks.gpu.tables import OURS
from trtfuse.formats.metadata import read_metadata
from trtfuse.result import light_model
from trtfuse.runtime.backends.kernels_torch import TorchKernels
from trtfuse.runtime.session import Session

MODELS = {"BERT-base": Config(), "MiniLM": Config(6, 384, 12)}
SHAPES = ((32, 384), (1, 128), (32, 128), (16, 512))
TARGETS = {("BERT-base", "half"): 2.2, ("BERT-base", "no"): 1.1}  # that of half padding is for the first shape
TOY = Config(1, 32, 2, 50)
PEER = "torch.compile"
_TOLERANCE = 2e-2
Feed = dict[str, np.ndarray]


def model_rows(name: str, device: str, toy: bool) -> Iterator[dict[str, Any]]:
    """The first row of BERT-base is the headline."""
    torch._dynamo.config.recompile_limit = 64
    config = TOY if toy else MODELS[name]
    source = encoder(config)
    ours = {varlen: our_kernels(source, varlen, device) for varlen in ("off", "packed")}
    peer = functools.partial(_peer_call, functools.cache(functools.partial(_peer, config, device)), device)
    for batch, seq in ((2, 8),) if toy else SHAPES:
        half = np.linspace(1, seq, batch).round() if batch > 1 else np.array([seq // 2])
        for padding, lengths in (("half", half), ("no", np.full(batch, seq))):
            row = model_row(ours["packed" if padding == "half" else "off"], peer, config.vocab, lengths, seq, device)
            target = TARGETS.get((name, padding)) if padding == "no" or (batch, seq) == SHAPES[0] else None
            yield {"case": f"{'toy' if toy else name}, {batch}x{seq}, {padding} padding", **row, "target": target}
    for kernels in ours.values():
        kernels.close()


def our_kernels(source: Any, varlen: str, device: str, longest: int = 512, **options: Any) -> TorchKernels:
    model = light_model(trtfuse.optimize(source, "fp16", varlen, seq=(1, 1, longest), verify=False, **options))
    metadata = read_metadata(model.proto)
    assert metadata is not None
    return TorchKernels(model, metadata, device)


def _peer(config: Config, device: str) -> Any:
    from transformers import BertConfig, BertModel

    sizes = config.vocab, config.hidden, config.layers, config.heads, 4 * config.hidden
    names = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    model = BertModel(BertConfig(**dict(zip(names, sizes)), attn_implementation="sdpa"), add_pooling_layer=False)
    for name, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(random_weights(name, tuple(parameter.shape)))
    model = model.eval().requires_grad_(False).half().to(device)
    return compiled(model.embeddings, device), [compiled(layer, device) for layer in model.encoder.layer]


def _peer_call(modules: Call, device: str, feed: Feed) -> Call:
    (embeddings, layers), real = modules(), feed["attention_mask"] == 1
    on_device = [torch.from_numpy(feed[name]).to(device) for name in ("input_ids", "token_type_ids")]
    mask = None if real.all() else torch.from_numpy(np.where(real, 0, -6e4)[:, None, None]).half().to(device)

    def call() -> torch.Tensor:
        x = embeddings(*on_device)
        for layer in layers:
            x = layer(x, mask)
            x = x[0] if isinstance(x, tuple) else x
        return x

    return call


def model_row(
    ours: TorchKernels, peer: Callable[[Feed], Call], vocab: int, lengths: np.ndarray, seq: int, device: str
) -> dict[str, Any]:
    """Times both on one batch, and compares their results."""
    real, interface = np.arange(seq) < lengths[:, None], ours.metadata.interface
    ids = np.random.default_rng(0).integers(1, vocab, real.shape) * real
    arrays = {"input_ids": ids, "attention_mask": real.astype(np.int64), "token_type_ids": 0 * ids}
    feed = {spec.name: arrays[spec.name] for spec in interface.padded_inputs or interface.inputs}
    outputs = {}

    def make_ours() -> Call:
        session, packing = Session(ours), interface.packing
        for _ in range(3):  # as a user calls it: the third run replays the runtime's own graph
            outputs[OURS] = session.run(feed)["last_hidden_state"][real]
        return functools.partial(ours.launch_steps, ours.prepare(packing.pack(feed) if packing else feed))

    def make_peer() -> Call:
        call = peer(feed)
        outputs[PEER] = call().float().cpu().numpy()[real]
        return call

    row = race({OURS: make_ours, PEER: make_peer}, device, repeats=2)
    error = float(abs(outputs[OURS] - outputs[PEER]).max() / abs(outputs[PEER]).max()) if len(outputs) == 2 else None
    if error is not None and not error <= _TOLERANCE:
        row["failed"][OURS], error = f"its result is off by {error:.2g} of the peer's range", None
    return row | {"error": error, "ratio": None if OURS in row["failed"] else speedup(row)}
