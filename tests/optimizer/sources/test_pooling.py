import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import trtfuse
from tests.support.compare import assert_close
from tests.support.encoders import encoder
from tests.support.repositories import TEXTS, add_modules, ids_of, mean_embeddings, output_for, repository, write_json

STATES = [output_for(ids_of(text)) for text in TEXTS]
POOLS = {
    "mean": lambda x: x.mean(0),
    "cls": lambda x: x[0],
    "last": lambda x: x[-1],
    "max": lambda x: x.max(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
}
MEAN = "Pooling", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}


def pooled(*modes):
    return np.array([np.concatenate([POOLS[mode](x) for mode in modes]) for x in STATES], np.float32)


@pytest.mark.parametrize("varlen", ["off", "packed"])
@pytest.mark.parametrize("mode", ["mean", "cls", "last", "max"])
def test_a_named_pooling(tmp_path, mode, varlen):
    result = trtfuse.optimize(repository(tmp_path), varlen=varlen, pooling=mode)
    assert [info.name for info in result.model.graph.output] == ["sentence_embedding"]
    assert (result.report.missed, result.report.padded_again) == ([], [])
    assert_close(trtfuse.load(result).embed(TEXTS), pooled(mode))


def test_auto_follows_the_modules(tmp_path):
    modes, rng = ["weightedmean", "cls", "mean_sqrt_len_tokens"], np.random.default_rng(0)
    add_modules(repository(tmp_path), ("Pooling", {"pooling_mode": modes}), ("Dense", {}), ("Normalize", {}))
    weight, bias = rng.normal(0, 0.1, (20, 96)).astype("f"), rng.normal(size=20).astype("f")
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "m2/model.safetensors")
    result, dense = (
        trtfuse.optimize(tmp_path, varlen="packed", pooling="auto"),
        np.tanh(pooled(*modes) @ weight.T + bias),
    )
    assert result.report.missed == []
    assert_close(trtfuse.load(result).embed(TEXTS), dense / np.linalg.norm(dense, axis=1, keepdims=True))


@pytest.mark.parametrize("mask", ["add", "inverted", "ids"])
def test_inputs_and_outputs_with_other_names(tmp_path, mask):
    result = trtfuse.optimize(repository(tmp_path, names={}, mask=mask), pooling="mean")
    assert_close(trtfuse.load(result).embed(TEXTS), mean_embeddings(TEXTS, mask=mask))


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ([MEAN, ("LSTM", {})], "sentence_transformers.models.LSTM"),
        ([MEAN, ("custom_code.Normalize", {})], "custom_code.Normalize"),
        ([("Pooling", {"pooling_mode_median_tokens": True})], "pooling_mode_median_tokens"),
        ([MEAN, ("Dense", {})], "lacks m2/model.safetensors"),
        ([MEAN, ("Dense", {"activation_function": "torch.nn.PReLU"})], "torch.nn.PReLU"),
        ([], "no Pooling"),
    ],
)
def test_modules_that_cannot_be_followed(cli, tmp_path, modules, cause):
    add_modules(repository(tmp_path / "m"), *modules)
    assert cli("optimize", "m", "-o", "out.onnx", "--pooling", "auto").is_refusal(cause)


def test_models_that_cannot_be_pooled(cli, tmp_path):
    repository(tmp_path / "m")
    assert cli("optimize", "m", "-o", "out.onnx", "--pooling", "auto").is_refusal("modules.json", "--pooling mean")
    onnx.save(encoder(head="first"), tmp_path / "head.onnx")
    assert cli("optimize", "head.onnx", "-o", "out.onnx", "--pooling", "mean").is_refusal("a vector for each token")


def test_a_files_outputs_stay_and_the_summary_mentions_it(cli, tmp_path):
    add_modules(repository(tmp_path / "m"), MEAN)
    assert "--pooling auto" in cli("optimize", "m/model.onnx", "-o", "out.onnx").out
    assert trtfuse.load(tmp_path / "out.onnx").outputs == ["last_hidden_state"]
    with pytest.raises(trtfuse.Unsupported, match="--pooling"):
        trtfuse.load(tmp_path / "out.onnx").embed(["w9"])


def test_verify_gives_the_source_the_recorded_head(cli, tmp_path):
    repository(tmp_path / "m")
    assert cli("optimize", "m", "-o", "out.onnx", "--pooling", "max").status == 0
    assert cli("verify", "m", "out.onnx").status == 0
    assert cli("verify", "m", "out.onnx", "--pooling", "mean").status == 1


def test_the_limit_and_the_prompts_are_those_of_sentence_transformers(tmp_path):
    add_modules(repository(tmp_path), MEAN)
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 7, "do_lower_case": True})
    prompts = {"prompts": {"query": "w20 ", "passage": "w21 "}, "default_prompt_name": "passage"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    session, loud = trtfuse.load(trtfuse.optimize(tmp_path, pooling="auto")), [text.upper() for text in TEXTS]
    for chosen, prompt in (({}, "w21 "), ({"prompt_name": "query"}, "w20 "), ({"prompt": ""}, "")):
        assert_close(session.embed(loud, **chosen), mean_embeddings([prompt + text for text in TEXTS], 7))
    with pytest.raises(trtfuse.Error, match="no prompt 'title'; the model has query, passage"):
        session.embed(TEXTS, prompt_name="title")
