"""What a fused ONNX file says about itself, under the key `trtfuse` of its metadata."""

import json
from dataclasses import asdict, dataclass

import onnx

from trtfuse.plugins.errors import Error

KEY = "trtfuse"
FORMAT = 1


@dataclass(frozen=True)
class Metadata:
    precision: str
    varlen: str
    target: str
    longest: int | None  # the longest sequence that the fusions were probed at

    def write(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=KEY, value=json.dumps({"format": FORMAT, **asdict(self)}))


def read_metadata(model: onnx.ModelProto) -> Metadata | None:
    """None for a model that trtfuse did not write."""
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
    if text is None:
        return None
    try:
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            raise Error(
                f"the model is in trtfuse's format {fields['format']}, and this version reads {FORMAT}; upgrade"
            )
        return Metadata(fields["precision"], fields["varlen"], fields["target"], fields["longest"])
    except (ValueError, KeyError, TypeError):
        raise Error(f"the model's {KEY!r} metadata is damaged; optimize its source again") from None
