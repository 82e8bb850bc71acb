import gc
from typing import NamedTuple

import onnx
import pytest

from tests.support.encoders import encoder
from tests.support.stand_ins import Machine
from trtfuse.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def is_refusal(self, *words, status=2):
        assert self.status == status, self
        assert self.err.startswith("error: ")
        assert self.err.count("\n") == 1
        assert all(word in self.err for word in words), self.err
        return True


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in `tmp_path`. An exception that would be a traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def source(tmp_path):
    onnx.save(encoder(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TRTFUSE_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True, scope="module")
def _frozen_imports():
    """PyTorch and transformers leave a million objects, which every later collection would go through again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def machine(monkeypatch):
    """Stand-ins for NVIDIA's software. `machine.has(...)` gives it GPUs and TensorRT."""
    stand_in = Machine(monkeypatch)
    yield stand_in
    stand_in.close()
