"""`Result`: an optimized model and its report."""

import functools
from pathlib import Path

import onnx

from .files import PathLike, require_writable
from .formats.report import Report
from .onnx_model.light_model import LightModel, lighten


class Result:
    """What `optimize`, `build` and `deploy` return. Every function that takes a model also takes a `Result`.

    Attributes:
        model: The optimized `onnx.ModelProto`. After `build` it is the engine's graph, with its attention in the form
            that ONNX Runtime can run too.
        report: What was fused, missed and verified.
        engine_path: The engine that was written, or None.
    """

    def __init__(self, light: LightModel, report: Report) -> None:
        self._light, self.report = light, report
        self.engine_path: Path | None = None

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """Made on first use, since it holds a copy of every weight."""
        return self._light.whole()

    def save(self, path: PathLike) -> None:
        """Write the ONNX file, whole or not at all.

        Args:
            path: The file to write. If the weights are over 2 GB, they go to `<path>.data`.
        """
        require_writable(path, *self._light.paths)
        light_model(self).save(path)


def light_model(result: Result) -> LightModel:
    """The result's model, including any edits that the user made to `result.model`."""
    if "model" in vars(result):
        return lighten(result.model)
    result._light.require_unchanged()
    return result._light
