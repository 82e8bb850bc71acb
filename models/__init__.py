"""Reference models: how to fetch or export each, and the counts that it fuses to."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Reference:
    name: str
    repository: str  # on Hugging Face
    keeps_head: bool = False  # else only its encoder is exported

    @property
    def counts(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.json")


MODELS = {
    model.name: model
    for model in (
        Reference("minilm", "Xenova/all-MiniLM-L6-v2"),
        Reference("bert-base", "google-bert/bert-base-uncased"),
        Reference("roberta-base", "FacebookAI/roberta-base"),
        Reference("distilbert", "distilbert/distilbert-base-uncased"),
        Reference("mpnet", "sentence-transformers/all-mpnet-base-v2"),
        Reference("cross-encoder", "cross-encoder/ms-marco-MiniLM-L6-v2", keeps_head=True),
        Reference("flan-t5-base", "google/flan-t5-base"),
        Reference("modernbert", "answerdotai/ModernBERT-base"),
        Reference("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    )
}
