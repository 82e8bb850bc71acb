"""Hugging Face's own client, against a small hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import shutil
import threading
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import onnx
import pytest
from huggingface_hub import constants, hf_api

import trtfuse
from tests.support.checkpoints import exporting_in_process
from tests.support.compare import assert_close
from tests.support.repositories import TEXTS, add_modules, mean_embeddings, repository, write_json
from trtfuse.driver.cached import runnable
from trtfuse.options import Settings
from trtfuse.sources import exports
from trtfuse.sources.child.job import Job
from trtfuse.sources.hub import open_on_hub

ID, OLD, NEW = "someone/model", "a" * 40, "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """`server.commits` has a folder for each commit, and `server.failure` is a status and a code, or "silent"."""

    def do_GET(self):
        path, failure = unquote(urlsplit(self.path).path), self.server.failure
        if failure == "silent":
            return self.server.done.wait()
        if failure:
            return self.reply(failure[0], b"{}", {"X-Error-Code": failure[1]})
        is_listing = path.startswith("/api/")
        revision, _, name = path.partition("/revision/" if is_listing else "/resolve/")[2].partition("/")
        commit = {"": NEW, "main": NEW, "v1": OLD}.get(revision, revision)
        if (folder := self.server.commits.get(commit)) is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if is_listing:
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
            return self.reply(200, json.dumps({"id": ID, "sha": commit, "siblings": files}).encode(), {})
        data = (folder / name).read_bytes()
        return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.failure, server.done = None, threading.Event()
    server.commits = {commit: repository(tmp_path / "hub" / commit) for commit in (OLD, NEW)}
    for folder in server.commits.values():
        add_modules(folder, ("Pooling", {"pooling_mode": "mean"}))
    write_json(server.commits[NEW] / "sentence_bert_config.json", {"max_seq_length": 6})
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(exports, "_EXTRA", {"absent-package": (1, 0)})
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.done.set()
    server.shutdown()
    server.server_close()


def test_a_revision_is_pinned_recorded_and_verified_against(hub, cli, tmp_path):
    assert f"{ID} at commit {OLD}" in cli("optimize", ID, "-o", "old.onnx", "--revision", "v1").out
    assert_close(trtfuse.load(tmp_path / "old.onnx").embed(TEXTS), mean_embeddings(TEXTS))
    latest = trtfuse.optimize(ID, verify=False)
    assert (latest.report.origin.commit, latest.report.text.truncates_at) == (NEW, 6)
    assert trtfuse.optimize(latest, verify=False).report.origin.commit == NEW
    (hub.commits[NEW] / "model.onnx").write_bytes(b"broken")
    shutil.rmtree(tmp_path / "downloads")
    assert cli("verify", ID, "old.onnx").status == 0
    assert cli("optimize", ID, "-o", "out", "--revision", "v2").is_refusal("no branch, tag or commit 'v2'")
    assert cli("optimize", "old.onnx", "-o", "out", "--revision", "v1").is_refusal("is on this machine")


def test_exports_of_two_revisions_do_not_replace_each_other(hub):
    old, new = (exports._cache_entry(open_on_hub(ID, revision), Job(loader=None)) for revision in ("v1", None))
    assert old.parent != new.parent


def test_a_cached_result_is_of_one_commit_and_needs_no_download(hub, tmp_path, monkeypatch):
    def start():
        return runnable(ID, Settings(verify=False), 0, [])

    first = start()
    next(tmp_path.glob(f"downloads/*/snapshots/{NEW}/model.onnx")).unlink()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert start().path == first.path
    monkeypatch.setitem(globals(), "NEW", OLD)  # the branch moves
    assert (first.report.text.truncates_at, start().report.text.truncates_at) == (6, 12)


def test_external_data_is_fetched_by_the_names_in_the_graph(hub):
    folder = hub.commits[NEW]
    model = onnx.load(folder / "model.onnx")
    (folder / "model.onnx").unlink()
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx/model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    assert len(list((folder / "onnx").iterdir())) > 2
    assert_close(trtfuse.load(trtfuse.optimize(ID, verify=False)).embed(TEXTS), mean_embeddings(TEXTS, 6))


def test_a_silent_hub_gives_way_to_the_stored_list(hub):
    trtfuse.optimize(ID, verify=False)
    hub.failure = "silent"
    assert trtfuse.optimize(ID, verify=False).report.text.truncates_at == 6


def test_a_cache_that_another_program_filled_in_part_is_not_taken_for_whole(hub, cli):
    write_json(hub.commits[NEW] / "config.json", {})
    for name in ("config.json", "model.onnx", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(ID, name)
    hub.failure = 400, ""
    assert cli("optimize", ID, "-o", "out").is_refusal("may hold only a part", "give the folder")


def test_a_repository_with_no_model_is_refused(hub, cli):
    for name in ("model.onnx", "modules.json"):
        (hub.commits[NEW] / name).unlink()
    assert cli("optimize", ID, "-o", "out").is_refusal(f"{ID} has no ONNX file")


def test_each_failure_names_its_cause(hub, cli, monkeypatch):
    write_json(hub.commits[NEW] / "config.json", {})
    (hub.commits[NEW] / "model.onnx").rename(hub.commits[NEW] / "model.safetensors")
    assert cli("optimize", ID, "-o", "out").is_refusal(f"{ID} has no ONNX file", "absent-package", "pip install")
    assert cli("optimize", "gpt2", "-o", "out").is_refusal("OWNER/NAME")
    hub.failure = 401, "RepoNotFound"
    assert cli("optimize", "someone/else", "-o", "out").is_refusal("no such model", "spelling", "hf auth login")
    hub.failure = 403, "GatedRepo"
    assert cli("optimize", "someone/else", "-o", "out").is_refusal("gated", "hf auth login")
    hub.failure = "silent"
    assert cli("optimize", "someone/else", "-o", "out").is_refusal("cannot be reached")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("optimize", "someone/else", "-o", "out").is_refusal("HF_HUB_OFFLINE")


def named(architecture, model_type, **config):
    return {"architectures": [architecture], "model_type": model_type, **config}


VIT = named("ViTModel", "vit", num_hidden_layers=1)
TROCR_PARTS = {"encoder": {"model_type": "vit"}, "decoder": {"model_type": "trocr"}}
WAVEFORM = {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "processor", "options", "words"),
    [
        (named("CLIPModel", "clip"), {}, [], ["CLIPModel", "save one of them alone"]),
        (named("YolosForObjectDetection", "yolos"), {}, [], ["YolosForObjectDetection", "encoders and classifiers"]),
        (named("VisionEncoderDecoderModel", "vision-encoder-decoder", **TROCR_PARTS), {}, [], ["VisionEncoderDecoder"]),
        (named("ViTMAEModel", "vit_mae", num_hidden_layers=1), {}, [], ["ViTMAEModel", "random numbers"]),
        (named("Wav2Vec2Model", "wav2vec2"), WAVEFORM, [], ["Wav2Vec2Model", "input_values of no fixed size"]),
        (named("WhisperForCausalLM", "whisper"), {}, [], ["WhisperForCausalLM", "takes input_features"]),
        (named("NovelModel", "novel"), {}, [], ["no model of the type 'novel'"]),
        ({"architecture": "resnet18", "pretrained_cfg": {}}, {}, [], ["timm's resnet18"]),
        (VIT, {"size": {"shortest_edge": 224}}, [], ["ViTModel", "pixel_values of no fixed size"]),
        (VIT, {"size": 64}, [], ["does not run on pixel_values of shape [batch, 3, 64, 64]"]),
        (VIT, {"size": 224}, ["--pooling", "mean"], ["pooling mean applies only to a model of text"]),
    ],
)
def test_what_cannot_be_exported_is_refused_before_its_weights_download(
    hub, cli, tmp_path, monkeypatch, config, processor, options, words
):
    folder = hub.commits[NEW] = tmp_path / "checkpoint"
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", processor)
    (folder / "model.safetensors").write_bytes(b"weights")
    monkeypatch.setattr(exports, "_EXTRA", {})
    with exporting_in_process():
        outcome = cli("optimize", ID, "-o", "out.onnx", *options)
    assert outcome.is_refusal(ID, *words)
    fetched = {path.name for path in (tmp_path / "downloads").glob("*/snapshots/*/*")}
    assert fetched == {"config.json", "preprocessor_config.json"}


def test_weights_download_once_the_child_has_taken_the_config(hub, tmp_path, monkeypatch):
    def ask(checkpoint, output, job, step):
        had_weights.append((checkpoint / "model.safetensors").exists())
        if output:
            shutil.copy(checkpoint / "model.safetensors", output / "model.onnx")
            write_json(output / "findings.json", {"is_exported": True})

    had_weights, children = [], [contextlib.nullcontext(SimpleNamespace(ask=ask))]
    write_json(hub.commits[NEW] / "config.json", {})
    (hub.commits[NEW] / "model.onnx").rename(hub.commits[NEW] / "model.safetensors")
    monkeypatch.setattr(exports, "_EXTRA", {})
    monkeypatch.setattr(exports, "Worker", lambda *_: children.pop())  # a second start would fail
    trtfuse.optimize(ID, verify=False)
    assert had_weights == [False, True]
