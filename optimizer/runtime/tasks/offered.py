"""Find a method's task in a result, or say what the result can do instead."""

from ...errors import Unsupported
from ...formats.metadata import Metadata
from ...formats.tasks import EMBEDDING, END_LOGITS, START_LOGITS, Task, TaskName

_FROM_CHECKPOINT = "optimized from its checkpoint or beside its config.json"
# What each method needs, and how a model that has it is made.
NEEDS: dict[TaskName, tuple[str, str]] = {
    "embed": (f"the output {EMBEDDING}", "optimize an encoder with --pooling auto, or with mean, cls, last or max"),
    "score": ("logits for each sequence", ""),
    "classify": (f"a sequence classifier with its labels, {_FROM_CHECKPOINT}", ""),
    "entities": (f"a token classifier with its labels, {_FROM_CHECKPOINT}", ""),
    "answer": (f"the outputs {START_LOGITS} and {END_LOGITS}", ""),
    "embed_sparse": ("a SPLADE head", "optimize a SPLADE checkpoint with --pooling auto, or else with splade"),
    "embed_tokens": ("a vector for each token", "optimize an encoder with --pooling tokens"),
    "generate": ("an encoder-decoder that was optimized with --task generate", ""),
}


def task_for(metadata: Metadata, method: TaskName) -> Task:
    if method not in metadata.methods:
        raise not_offered(metadata, method)
    return metadata.tasks[method]


def not_offered(metadata: Metadata, method: TaskName) -> Unsupported:
    if metadata.generation:
        return Unsupported(f"this model can only generate; for {method} with its encoder, optimize it without --task")
    if method in metadata.tasks and metadata.text is None:
        advice = "optimize it from its Hugging Face id, or from a folder that has its tokenizer.json"
        return Unsupported(f"the model has no tokenizer, so it serves only run; {advice}")
    if method in metadata.tasks:
        return Unsupported(f"{method} needs to know where each token stands, which only a tokenizer.json tells")
    needs, advice = NEEDS[method]
    outputs = ", ".join(spec.name for spec in metadata.interface.outputs)
    offered = ", ".join([*metadata.methods, "run"])
    parts = [f"{method} needs {needs}", f"this model gives {outputs}, and its methods are {offered}", advice]
    return Unsupported("; ".join(filter(None, parts)))
