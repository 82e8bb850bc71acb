import json
import os
import sys

import numpy as np
import pytest

import trtfuse
from tests.support.compare import assert_close, run
from tests.support.repositories import TEXTS, WORDS, tokenizer, write_json
from trtfuse.checkpoints import exports
from trtfuse.onnx_model.read import read_model

pytestmark = pytest.mark.filterwarnings("ignore")

BERT = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 48}
T5 = {"d_model": 32, "d_kv": 16, "num_heads": 2, "num_layers": 1, "d_ff": 48}
# Stands for the exporter. It copies the weights, and logs its job.
COPIER = """import json, pathlib, shutil, sys
job = json.loads(sys.argv[1])
shutil.copy(job["checkpoint"] + "/model.safetensors", job["output"] + "/model.onnx")
print(job["head"], file=open(job["checkpoint"] + "/jobs.log", "a"))
"""


def checkpoint(folder, architecture):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    sizes = T5 if architecture.startswith("T5") else BERT | {"initializer_range": 0.3, "max_position_embeddings": 24}
    model = kind(kind.config_class(vocab_size=len(WORDS), **sizes)).eval()
    model.save_pretrained(folder)
    names = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"], "pad_token": "[PAD]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(), model_max_length=24, **names).save_pretrained(
        folder
    )
    return model


@pytest.fixture
def unexported(tmp_path, source, monkeypatch):
    """A folder that looks like a checkpoint, with a stand-in for the exporter."""
    write_json(tmp_path / "m/config.json", {"architectures": ["SomeModel"]})
    source.rename(tmp_path / "m/model.safetensors")
    monkeypatch.setattr(exports, "CHILD", [sys.executable, "-c", COPIER])
    monkeypatch.setattr(exports, "_EXTRA", ())
    return tmp_path / "m"


def test_a_reranker_scores_as_sentence_transformers_does(tmp_path):
    peer, torch = pytest.importorskip("sentence_transformers"), pytest.importorskip("torch")
    checkpoint(tmp_path, "BertForSequenceClassification")
    steps, pairs = [], [(query, passage) for query in TEXTS for passage in TEXTS]
    result = trtfuse.optimize(tmp_path, varlen="packed", progress=lambda step, *_: steps.append(step))
    assert "Exporting to ONNX" in steps
    want = peer.CrossEncoder(str(tmp_path), device="cpu").predict(pairs, activation_fn=torch.nn.Identity())
    assert_close(trtfuse.load(result).score(pairs), want)


@pytest.mark.parametrize(
    ("architecture", "head", "outputs"),
    [
        ("BertForQuestionAnswering", "QuestionAnswering", ["start_logits", "end_logits"]),
        ("T5ForConditionalGeneration", "", ["last_hidden_state"]),
    ],
)
def test_outputs_get_their_usual_names(tmp_path, architecture, head, outputs):
    model, torch = checkpoint(tmp_path, architecture), pytest.importorskip("torch")
    from trtfuse.checkpoints.export_process import export

    export(str(tmp_path), head, {}, str(tmp_path), step=lambda _: None)
    graph, ids = read_model(tmp_path / "model.onnx"), np.arange(5, 15).reshape(2, 5)
    given = {"input_ids": ids, "attention_mask": 1 + 0 * ids, "token_type_ids": 0 * ids}
    got = run(graph.whole(), {info.name: given[info.name] for info in graph.inputs})
    want = (model if head else model.encoder)(torch.from_numpy(ids))
    assert list(got) == outputs
    for name in outputs:
        assert_close(got[name], want[name].detach().numpy())


def test_missing_weights_and_a_repositorys_own_code_are_refused(tmp_path):
    checkpoint(tmp_path, "BertModel")
    from trtfuse.checkpoints.export_process import export

    with pytest.raises(trtfuse.Error, match=r"lacks 2 weights .* such as classifier\.bias"):
        export(str(tmp_path), "TokenClassification", {}, str(tmp_path), step=lambda _: None)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    write_json(tmp_path / "config.json", json.loads((tmp_path / "config.json").read_text()) | own)
    with pytest.raises(trtfuse.Error, match="its own code"):
        export(str(tmp_path), "", {}, str(tmp_path), step=lambda _: None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("head", ["", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM"])
def test_the_head_follows_the_config(unexported, head):
    write_json(unexported / "config.json", {"architectures": [f"SomeFor{head or 'CausalLM'}"]})
    trtfuse.explain(unexported)
    assert (unexported / "jobs.log").read_text() == f"{head}\n"


def test_an_export_is_kept_until_the_checkpoint_changes(unexported, cache_folder):
    for expected in (1, 1, 2):
        if expected == 2:
            os.utime(unexported / "model.safetensors", (1, 1))
        trtfuse.explain(unexported)
        assert (unexported / "jobs.log").read_text().count("\n") == expected
    assert len(list(cache_folder.rglob("model.onnx"))) == 1


def test_refusals_name_their_cause(cli, unexported, monkeypatch, cache_folder):
    monkeypatch.setattr(exports, "CHILD", [sys.executable, "-c", "raise SystemExit('out of memory')"])
    assert cli("explain", "m").is_refusal("cannot export folder m", "out of memory")
    assert not list(cache_folder.rglob(".partial-*"))
    monkeypatch.setattr(exports, "_EXTRA", ("absent_package",))
    assert cli("explain", "m").is_refusal("absent_package", "pip install '.[export]'")
    (unexported / "model.safetensors").rename(unexported / "pytorch_model.bin")
    assert cli("explain", "m").is_refusal("no pickle")
