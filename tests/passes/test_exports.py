"""What real exporters write. Paddle's and TensorFlow's files are in `tests/data`: two layers, random weights."""

import numpy as np
import onnx
import pytest

import trtfuse
from tests.support import DATA
from tests.support.compare import assert_close, run
from tests.support.sentences import measure
from trtfuse.models import MODELS
from trtfuse.sources.read import locate

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("path", sorted(DATA.glob("*.onnx")), ids=lambda path: path.stem)
@pytest.mark.parametrize(("varlen", "target"), [("off", "plugin"), ("packed", "native")])
def test_paddle_and_tensorflow(path, varlen, target):
    source, result = onnx.load(path), trtfuse.optimize(path, varlen=varlen, target=target)
    assert result.report.counts["FusedAttention"] == 2
    assert result.report.counts["SkipNorm"] == 4
    assert not result.report.missed
    real = np.arange(11) < np.array([[11], [4]])
    given = {"input_ids": np.arange(5, 27).reshape(2, 11), "attention_mask": 1, "token_type_ids": 1}
    types = {
        info.name: onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type) for info in source.graph.input
    }
    inputs = {name: (given[name] * real).astype(dtype) for name, dtype in types.items()}
    name = source.graph.output[0].name
    assert_close(trtfuse.load(result.model).run(inputs)[name][real], run(source, inputs)[name][real])


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_decoder_with_cross_attention(dynamo, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {
                f"{x}coder_{name}": size
                for x in ("en", "de")
                for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
            }
            self.inner = transformers.BartModel(
                transformers.BartConfig(vocab_size=50, d_model=32, max_position_embeddings=40, init_std=0.2, **sizes)
            )

        def forward(self, ids, mask, targets):
            return self.inner(ids, mask, decoder_input_ids=targets, use_cache=False)[0]

    torch.manual_seed(0)
    model, names = Model().eval(), ["ids", "mask", "targets"]
    axes = {name: {0: "batch", 1: "out" if name == "targets" else "seq"} for name in names}
    example = torch.full((2, 9), 5), (torch.arange(9) < torch.tensor([[9], [4]])).long(), torch.full((2, 6), 7)
    dynamic = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    program = torch.onnx.export(
        model, example, tmp_path / "m.onnx", input_names=names, output_names=["y"], dynamo=dynamo, **dynamic
    )
    inputs = (
        torch.randint(3, 50, (3, 13)),
        (torch.arange(13) < torch.tensor([[13], [2], [7]])).long(),
        torch.randint(3, 50, (3, 4)),
    )
    for target, runtime in (("native", "onnxruntime"), ("plugin", "kernels")):
        result = trtfuse.optimize(program or tmp_path / "m.onnx", target=target)
        assert result.report.counts["FusedAttention"] == 3
        assert_close(
            trtfuse.load(result.model, runtime).run(dict(zip(names, inputs)))["y"], model(*inputs).detach().numpy()
        )


@pytest.mark.hub
def test_minilm_on_real_sentences():
    model = MODELS["minilm"]
    path = locate(model.repository)
    assert trtfuse.check(path, model.counts, verify=False).missed == []
    assert measure(model, path, "fp32")["largest difference"] <= 1e-4
    assert measure(model, path, "fp16")["lowest sentence cosine"] >= 0.9999
