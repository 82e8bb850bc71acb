"""Take a model through the passes and verification, to a `Result`."""

import functools

import onnx

from .files import PathLike, require_writable
from .formats.report import Report
from .onnx_model.light_model import LightModel, lighten


class Result:
    """An optimized model and the report on it.

    After `build`, the model is the engine's graph, with its attention in the form that ONNX Runtime runs too.
    """

    def __init__(self, light: LightModel, report: Report) -> None:
        self._light, self.report = light, report

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """Made on first use, since it holds a copy of every weight."""
        return self._light.whole()

    def save(self, path: PathLike) -> None:
        """Write the ONNX file, whole or not at all. Weights over 2 GB go to `<path>.data`."""
        require_writable(path, *self._light.paths)
        light_model(self).save(path)


def light_model(result: Result) -> LightModel:
    """With any changes that were made to `result.model`."""
    return lighten(result.model) if "model" in vars(result) else result._light
