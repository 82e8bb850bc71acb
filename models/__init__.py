"""Reference models: how to fetch or export each, and the counts that it fuses to."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Reference:
    name: str
    repository: str  # on Hugging Face
    loader: str | None = None  # the class of `transformers` to export, if the repository has no ONNX file
    inputs: tuple[str, ...] = ("input_ids", "attention_mask")
    attention: str | None = None  # its `attn_implementation`, where the default does not export

    @property
    def counts(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.json")


_WITH_TYPES = ("input_ids", "attention_mask", "token_type_ids")
MODELS = {
    model.name: model
    for model in (
        Reference("minilm", "Xenova/all-MiniLM-L6-v2", None, _WITH_TYPES),
        Reference("bert-base", "google-bert/bert-base-uncased", "AutoModel", _WITH_TYPES),
        Reference("roberta-base", "FacebookAI/roberta-base", "AutoModel"),
        Reference("distilbert", "distilbert/distilbert-base-uncased", "AutoModel"),
        Reference("mpnet", "sentence-transformers/all-mpnet-base-v2", "AutoModel"),
        Reference(
            "cross-encoder", "cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification", _WITH_TYPES
        ),
        Reference("flan-t5-base", "google/flan-t5-base", "T5EncoderModel", attention="eager"),
        Reference("modernbert", "answerdotai/ModernBERT-base", "AutoModel"),
        Reference("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModel"),
    )
}
