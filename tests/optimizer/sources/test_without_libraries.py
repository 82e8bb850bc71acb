"""With the base install, a shipped ONNX file is taken only if every setting is known to agree with it."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from safetensors.numpy import save_file
from tokenizers import normalizers, processors

import trtfuse
from tests.support.compare import assert_close
from tests.support.repositories import (
    TEXTS,
    add_modules,
    ids_of,
    mean_embeddings,
    output_for,
    repository,
    tokenizer,
    write_json,
)
from trtfuse.sources import exports
from trtfuse.text.special_tokens import add_start_and_end

MEAN = "Pooling", {"pooling_mode": "mean"}
PAIRS = [("w9", "w8"), ("w7 w20", "w11")]


@pytest.fixture(autouse=True)
def _base_install(monkeypatch):
    monkeypatch.setattr(exports, "_EXTRA", {"absent-package": (1, 0)})


@pytest.fixture
def embedder(tmp_path):
    add_modules(repository(tmp_path / "m"), MEAN)
    write_json(tmp_path / "m/config.json", {})
    return tmp_path / "m"


def weights_of(folder):
    """As PyTorch would store those of the folder's ONNX file, with a head that was not exported."""
    arrays = [numpy_helper.to_array(tensor) for tensor in onnx.load(folder / "model.onnx").graph.initializer]
    weights = {f"w{index}": array.T.copy() for index, array in enumerate(arrays) if array.dtype == "f" and array.ndim}
    return weights | {"pooler": np.ones((32, 32), "f")}


CHANGES = {
    "one value": lambda array: np.where(np.arange(array.size).reshape(array.shape) == 5, array + 1e-3, array),
    "reordered": lambda array: np.roll(array, 1, 0),
    "new tokens": lambda array: np.concatenate([array, array[:1]]),
}


@pytest.mark.parametrize(("change", "rank"), [("one value", 1), ("one value", 2), ("reordered", 2), ("new tokens", 2)])
def test_weights_that_were_trained_further_are_noticed(cli, embedder, change, rank):
    weights = weights_of(embedder)
    name = next(name for name, array in weights.items() if array.ndim == rank and array.size > 5)
    save_file(weights | {name: CHANGES[change](weights[name]).astype("f")}, embedder / "model.safetensors")
    assert cli("optimize", "m", "-o", "out").is_refusal("has other weights", "pip install '.[export]'")


def test_the_same_weights_are_taken_and_the_summary_says_what_was_not_compared(cli, embedder, tmp_path):
    save_file(weights_of(embedder), embedder / "model.safetensors")
    assert "any comparison from text" in cli("optimize", "m", "-o", "out.onnx").out.partition("Not run")[2]
    assert_close(trtfuse.load(tmp_path / "out.onnx").embed(TEXTS), mean_embeddings(TEXTS))
    (embedder / "model.safetensors").rename(embedder / "pytorch_model.bin")
    assert cli("optimize", "m", "-o", "out").is_refusal("needs PyTorch", "give its path")
    assert cli("optimize", "m/model.onnx", "-o", "out", "--no-verify").status == 0


def test_a_result_beside_the_weights_does_not_stand_for_them(cli, embedder):
    save_file(weights_of(embedder), embedder / "model.safetensors")
    onnx.save(trtfuse.optimize(embedder, verify=False).model, embedder / "model.onnx")
    assert cli("optimize", "m", "-o", "out").is_refusal("exporting it needs")
    assert_close(trtfuse.load(embedder).embed(TEXTS), mean_embeddings(TEXTS))


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("tokenizer_config.json", {"do_lower_case": True}, "do_lower_case=True"),
        ("tokenizer_config.json", {"strip_accents": True}, "strip_accents=True"),
        ("tokenizer_config.json", {"add_eos_token": False}, "add_eos_token=False"),
        ("tokenizer_config.json", {"src_lang": "fr"}, "the setting src_lang"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"39": {"content": "[Q]"}}}, "added token '[Q]'"),
        ("special_tokens_map.json", {"additional_special_tokens": ["[D]"]}, "special token '[D]'"),
        ("added_tokens.json", {"[Q]": 40}, "added token '[Q]'"),
        ("sentence_bert_config.json", {"tokenizer_args": {"do_lower_case": True}}, "do_lower_case=True"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 5}}}, "processing_kwargs"),
    ],
)
def test_a_tokenizer_setting_in_doubt_asks_for_the_extra(cli, embedder, file, settings, cause):
    write_json(embedder / file, settings)
    assert cli("optimize", "m", "-o", "out").is_refusal(cause, "export extra")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"new_setting": 1}, "new_setting"), ({"model_args": {"weights_only": False}}, "weights_only")],
)
def test_a_setting_that_nothing_applies_stops_the_run_by_name(cli, embedder, settings, cause):
    write_json(embedder / "sentence_bert_config.json", settings)
    assert cli("optimize", "m", "-o", "out").is_refusal(cause)


def test_a_wordpiece_class_lowers_the_case_unless_its_config_says_otherwise(cli, embedder):
    cased = tokenizer()
    cased.normalizer = normalizers.BertNormalizer(lowercase=False)
    cased.save(str(embedder / "tokenizer.json"))
    write_json(embedder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    assert cli("optimize", "m", "-o", "out").is_refusal("do_lower_case=True")
    (embedder / "tokenizer.json").rename(embedder / "vocab.txt")
    assert cli("optimize", "m", "-o", "out").is_refusal("another form than tokenizer.json", "export extra")


@pytest.mark.parametrize("key", ["tokenizer_args", "processor_kwargs"])
def test_the_length_and_the_side_among_a_tokenizers_arguments(embedder, key):
    arguments = {"model_max_length": 5, "truncation_side": "left"}
    write_json(embedder / "sentence_bert_config.json", {"max_seq_length": 9, key: arguments})
    got = trtfuse.load(trtfuse.optimize(embedder, verify=False)).embed(TEXTS, prompt_name="query")
    assert_close(got, mean_embeddings([" ".join(text.split()[-3:]) for text in TEXTS]))


@pytest.mark.parametrize("name", ["", "model.onnx"])
def test_an_export_without_its_modules_keeps_the_limit_beside_it(tmp_path, name):
    write_json(repository(tmp_path) / "sentence_bert_config.json", {"max_seq_length": 5})
    result = trtfuse.optimize(tmp_path / name, pooling="mean", verify=False)
    assert_close(trtfuse.load(result).embed(TEXTS), mean_embeddings(TEXTS, 5))


def test_an_end_token_that_only_the_config_has_is_added(cli, embedder, tmp_path):
    lacking = tokenizer(special=False)
    lacking.post_processor = processors.TemplateProcessing("[CLS] $A", "[CLS] $A [CLS]:1 $B:1", [("[CLS]", 2)])
    lacking.save(str(embedder / "tokenizer.json"))
    asked = {"add_bos_token": True, "bos_token": "[CLS]", "add_eos_token": True, "eos_token": "[SEP]"}
    write_json(embedder / "tokenizer_config.json", asked | {"model_max_length": 12})
    assert "texts get the end token [SEP]" in cli("optimize", "m", "-o", "out.onnx", "--no-verify").out
    assert_close(trtfuse.load(tmp_path / "out.onnx").embed(TEXTS), mean_embeddings(TEXTS))
    assert len(add_start_and_end(lacking, asked)) == 1
    pair = lacking.encode("w9", "w8")
    assert (pair.ids, pair.type_ids) == ([2, 9, 3, 2, 8, 3], [0, 0, 0, 1, 1, 1])
    assert add_start_and_end(lacking, asked) == []


@pytest.mark.parametrize("varlen", ["off", "packed"])
def test_a_prompt_is_left_out_of_every_pooling(embedder, varlen):
    modes = ["mean", "cls", "max", "lasttoken", "weightedmean"]
    add_modules(embedder, ("Pooling", {"pooling_mode": modes, "include_prompt": False}))
    result = trtfuse.optimize(embedder, varlen=varlen)
    session = trtfuse.load(result)
    assert result.report.padded_again == []

    def want(text, skipped):
        x = output_for(ids_of(text))[skipped:]
        return np.concatenate([x.mean(0), x[0], x.max(0), x[-1], np.average(x, 0, np.arange(len(x)) + skipped + 1)])

    assert_close(session.embed(TEXTS, prompt="w20 w21 "), np.array([want(f"w20 w21 {t}", 3) for t in TEXTS], "f"))
    assert_close(session.embed(TEXTS), np.array([want(text, 0) for text in TEXTS], "f"))
    ids = [ids_of(TEXTS[0])]
    for form in (ids, np.array(ids)):  # a tokenizer's own output has no pooling mask
        found = session.run({"input_ids": form, "attention_mask": np.ones_like(ids).tolist()})
        assert_close(found["sentence_embedding"], np.array([want(TEXTS[0], 0)], "f"))


def reranker(folder, *modules):
    add_modules(repository(folder, head="first"), *modules)
    write_json(folder / "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    return np.array([output_for([*ids_of(query), *ids_of(passage)[1:]], head="first") for query, passage in PAIRS])


def test_a_rerankers_modules_are_applied_or_it_gives_no_score(tmp_path):
    dense = {"module_input_name": "scores", "activation_function": "torch.nn.Mish", "bias": False, "use_residual": True}
    logits = reranker(tmp_path, ("Dense", dense))
    weight, residual = np.random.default_rng(0).normal(0, 0.2, (2, 1, 32)).astype("f")
    save_file({"linear.weight": weight, "residual.weight": residual}, tmp_path / "m1/model.safetensors")
    z = logits @ weight[0]
    want, result = z * np.tanh(np.log1p(np.exp(z))) + logits @ residual[0], trtfuse.optimize(tmp_path)
    assert_close(trtfuse.load(result).score(PAIRS), want)
    assert_close(trtfuse.load(result).score(PAIRS, activation=True), 1 / (1 + np.exp(-want)))
    trtfuse.verify(tmp_path, result)
    for source, pooling in ((tmp_path, "none"), (tmp_path / "model.onnx", None)):
        with pytest.raises(trtfuse.Unsupported, match="no tokenizer"):
            trtfuse.load(trtfuse.optimize(source, pooling=pooling, verify=False)).score(PAIRS)
    with pytest.raises(trtfuse.Unsupported):
        trtfuse.load(tmp_path).score(PAIRS)
    with pytest.raises(trtfuse.Unsupported, match="pooling mean would drop its head"):
        trtfuse.optimize(tmp_path, pooling="mean")
    reranker(tmp_path, ("CNN", {}))
    with pytest.raises(trtfuse.Unsupported, match="CNN"):
        trtfuse.optimize(tmp_path)


@pytest.mark.parametrize(
    ("in_pipeline", "in_config", "activate"),
    [
        ({}, {}, lambda logits: logits),  # it has several labels
        ({}, {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh"}, np.tanh),
        (
            {"activation_fn": "torch.nn.ReLU"},
            {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}},
            lambda x: x.clip(0),
        ),
    ],
)
def test_the_activation_is_read_from_each_of_its_places(tmp_path, in_pipeline, in_config, activate):
    logits = reranker(tmp_path)
    write_json(tmp_path / "config_sentence_transformers.json", {"model_type": "CrossEncoder"} | in_pipeline)
    write_json(tmp_path / "config.json", in_config)
    session = trtfuse.load(trtfuse.optimize(tmp_path, verify=False))
    assert_close(session.score(PAIRS), logits)
    assert_close(session.score(PAIRS, activation=True), activate(logits))
