"""The other optimizers, each from an ONNX file to an ONNX file: `python -m benchmarks.peers PEER SOURCE OUTPUT`."""

import sys
from collections.abc import Callable


def onnxruntime_optimizer(source: str, output: str, model_type: str = "bert") -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, model_type=model_type).save_model_to_file(output)


def onnxscript_optimizer(source: str, output: str) -> None:
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    onnx_ir.save(optimize_for_ort(onnx_ir.load(source))[0], output)


PEERS: dict[str, Callable[[str, str], None]] = {
    "onnxruntime": onnxruntime_optimizer,
    "onnxscript": onnxscript_optimizer,
}

if __name__ == "__main__":
    PEERS[sys.argv[1]](*sys.argv[2:])
