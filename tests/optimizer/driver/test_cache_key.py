"""Whatever can change a result changes its key."""

import dataclasses
import importlib.metadata
import os
import shutil

import onnx
import pytest

from tests.support.repositories import add_modules, repository, write_json
from trtfuse.driver import cache_key
from trtfuse.errors import Error
from trtfuse.options import Settings
from trtfuse.sources.resolve import resolve


def key(model, device=0, **settings):
    return cache_key.key_of(resolve(model), Settings(**settings), device)


def rewrite(path):
    """With the same size and the same time of modification, as `cp -p` may leave it."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of a file system is coarse
        path.write_bytes(path.read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def folder(tmp_path):
    """A checkpoint that ships its graph in onnx/, with external data."""
    folder = repository(tmp_path / "m")
    add_modules(folder, ("Pooling", {"pooling_mode": "mean"}), ("Dense", {}))
    write_json(folder / "config.json", {})
    for name in ("model.safetensors", "m2/model.safetensors", "spiece.model", "README.md"):
        (folder / name).write_text("-")
    (folder / "onnx").mkdir()
    graph = onnx.load(folder / "model.onnx")
    (folder / "model.onnx").unlink()
    onnx.save(graph, folder / "onnx/model.onnx", save_as_external_data=True, location="weights.data")
    return folder


@pytest.fixture
def forget():
    """What a process looks up only once."""

    def clear():
        cache_key._libraries.cache_clear()
        cache_key._own_code.cache_clear()

    yield clear
    clear()


@pytest.mark.parametrize(
    ("given", "unread"), [("", {"README.md"}), ("onnx/model.onnx", {"README.md", "model.safetensors"})]
)
def test_each_file_that_is_read_is_in_the_state(folder, given, unread):
    first = before = key(folder / given)
    without_effect = set()
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        rewrite(path)
        if (after := key(folder / given)) == before:
            without_effect.add(path.relative_to(folder).as_posix())
        before = after
    assert without_effect == unread
    assert before.request == first.request


def test_a_file_that_appears_and_a_link_that_moves(folder, tmp_path):
    (link := tmp_path / "current").symlink_to(folder)
    first = key(link)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 6})
    second = key(link)
    link.unlink()
    link.symlink_to(shutil.copytree(folder, tmp_path / "next"))
    keys = [first, second, key(link)]
    assert (len({found.state for found in keys}), len({found.request for found in keys})) == (3, 1)


def test_the_working_folder_does_not_count(folder, monkeypatch):
    whole = key(folder / "onnx/model.onnx")
    monkeypatch.chdir(folder / "onnx")
    assert key("model.onnx") == whole


def test_every_setting_but_progress_is_in_the_request(folder):
    location, usual = resolve(folder), key(folder)
    without_effect = []
    for field in dataclasses.fields(Settings):
        settings = Settings()
        object.__setattr__(settings, field.name, folder / "README.md")
        if cache_key.key_of(location, settings, 0).request == usual.request:
            without_effect.append(field.name)
    assert without_effect == ["progress"]


def test_samples_count_by_their_content(folder, tmp_path):
    states = []
    for content in ("w9", "w8", "w9"):
        (tmp_path / "samples.txt").write_text(content)
        states.append(key(folder, samples=tmp_path / "samples.txt").state)
    assert states[0] == states[2] != states[1]
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("absent", "No such file"), ("pipe", "not a regular file")):
        with pytest.raises(Error, match=cause):
            key(folder, samples=tmp_path / name)


@pytest.mark.parametrize("name", ["driver/loop.py", "passes/fuse/attention.py", "plugins/ops/tiles.json"])
def test_trtfuses_own_files_are_in_the_state(folder, monkeypatch, forget, name):
    before = key(folder)
    content_of = cache_key._content_of
    monkeypatch.setattr(cache_key, "_content_of", lambda p: "new" if p.as_posix().endswith(name) else content_of(p))
    forget()
    assert key(folder).state != before.state


def test_libraries_are_in_the_state(folder, machine, monkeypatch, forget):
    machine.has(89)
    versions, states = {}, []
    monkeypatch.setattr(importlib.metadata, "version", lambda name: versions.get(name, "99.0"))
    for name in ("none", "onnxruntime-gpu", "tensorrt-rtx", "torch"):
        versions[name] = "1.0"  # too old for the export extra
        cache_key._libraries.cache_clear()
        states.append(key(folder).state)
    assert len(set(states)) == 4


def test_the_kind_of_machine_is_in_the_request(folder, machine, monkeypatch):
    def on(*archs, device=0, full=None):
        machine.has(*archs, full=full)
        return key(folder, device).request

    requests = [on(), on(89), on(86), on(89, full="11.2.1")]
    assert on(89, 86, device=1) == on(86)
    assert on(70) == on()  # no TensorRT serves it, so it gets the graph too
    is_exact = cache_key.is_exact_for_any_weight()
    monkeypatch.setattr(cache_key, "is_exact_for_any_weight", lambda: not is_exact)
    assert len({*requests, on()}) == 5
