"""What a result can do with text: for each method of a session, the output that it reads, and how."""

from typing import Literal

import msgspec

from .interface import Interface, Positive

TaskName = Literal["embed", "score", "classify", "entities", "answer", "embed_sparse", "embed_tokens", "generate"]
Activation = Literal["Softmax", "Sigmoid", "Identity"]
EMBEDDING, SPARSE_EMBEDDING, LOGITS = "sentence_embedding", "sparse_embedding", "logits"
START_LOGITS, END_LOGITS = "start_logits", "end_logits"
TOKEN_EMBEDDINGS = "token_embeddings"
STATES = ("last_hidden_state", TOKEN_EMBEDDINGS)  # as `transformers` and sentence-transformers name them


class Task(msgspec.Struct, frozen=True):
    output: str
    labels: list[str] = []  # for `classify` and `entities`: the name of each logit
    activation: Activation | None = None  # what `classify` applies to them
    most_active: Positive | None = None  # for `embed_sparse`: only so many of the largest weights are kept
    pooling: str | None = None  # for `embed`: the mode of a head that trtfuse attached, or several joined by "+"


Tasks = dict[TaskName, Task]


def tasks_of(interface: Interface, declared: Tasks | None = None) -> Tasks:
    """The tasks that the outputs show by their names and shapes, and those `declared` that they suit.

    Running one also takes a tokenizer.
    """
    outputs, pooled = [spec.name for spec in interface.outputs], interface.pooled_outputs
    candidates: Tasks = {"embed": Task(EMBEDDING), "score": Task(LOGITS), "answer": Task(START_LOGITS)}
    candidates["embed_sparse"] = Task(SPARSE_EMBEDDING)
    if len(outputs) == 1 and pooled and outputs[0] not in (EMBEDDING, SPARSE_EMBEDDING):
        candidates["score"] = Task(outputs[0])
    if states := [name for name in STATES if name in outputs]:
        candidates["embed_tokens"] = Task(states[-1])
    candidates |= declared or {}
    return {name: task for name, task in candidates.items() if suits(interface, name, task)}


def suits(interface: Interface, name: TaskName, task: Task) -> bool:
    """Whether the model has the output that the task reads, in the shape that it needs."""
    by_token = interface.rows_by_token
    if name == "generate":
        return True
    if name == "answer":
        return by_token.get(task.output) == by_token.get(END_LOGITS) == []
    if name == "embed_tokens":
        return len(by_token.get(task.output, [])) == 1
    if name == "entities":
        return by_token.get(task.output) == [len(task.labels)]
    if task.output not in interface.pooled_outputs:
        return False
    row = next(spec.shape or [] for spec in interface.outputs if spec.name == task.output)[1:]
    if name == "classify":
        return row == [len(task.labels)] and task.activation is not None
    return name != "embed_sparse" or len(row) == 1
