"""What a result takes for granted about its inputs, beyond what its source does. `trtfuse.load` refuses the rest."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Assumptions:
    binary_masks: list[str] = field(default_factory=list)  # these inputs hold only 0 and 1
    pad_ids: dict[str, int] = field(default_factory=dict)  # what these inputs hold at padding
    real_columns: list[int] = field(default_factory=list)  # a pooler reads these, so they are not padding
    nonempty: bool = False  # each row has a real token
    leading_token: bool = False  # no row's first token is one of the `pad_ids`
    hidden_ids: dict[str, int] = field(default_factory=dict)  # a softmax hides these, so no row holds them alone

    def __or__(self, other: "Assumptions") -> "Assumptions":
        return Assumptions(
            binary_masks=sorted({*self.binary_masks, *other.binary_masks}),
            pad_ids=self.pad_ids | other.pad_ids,
            real_columns=sorted({*self.real_columns, *other.real_columns}),
            nonempty=self.nonempty or other.nonempty,
            leading_token=self.leading_token or other.leading_token,
            hidden_ids=self.hidden_ids | other.hidden_ids,
        )

    def in_words(self) -> list[str]:
        lines = [f"{name} holds only 0 and 1" for name in self.binary_masks]
        lines += [f"{name} holds {value} at padding" for name, value in self.pad_ids.items()]
        lines += [f"column {column}, which a pooler reads, is not padding" for column in self.real_columns]
        lines += [f"no row of {name} holds only {value}" for name, value in self.hidden_ids.items()]
        if self.nonempty:
            lines.append("each row has a real token")
        if self.leading_token:
            lines.append("no row starts with the pad id")
        return lines
