"""What a result takes for granted about its inputs, beyond what its source does. `trtfuse.load` refuses the rest."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Assumptions:
    binary_masks: list[str] = field(default_factory=list)  # these inputs hold only 0 and 1
    pad_ids: dict[str, int] = field(default_factory=dict)  # what these inputs hold at padding
    real_columns: list[int] = field(default_factory=list)  # a pooler reads these, so they are not padding
    nonempty: bool = False  # each row has a real token

    def __or__(self, other: "Assumptions") -> "Assumptions":
        return Assumptions(
            binary_masks=sorted({*self.binary_masks, *other.binary_masks}),
            pad_ids=self.pad_ids | other.pad_ids,
            real_columns=sorted({*self.real_columns, *other.real_columns}),
            nonempty=self.nonempty or other.nonempty,
        )

    def in_words(self) -> list[str]:
        lines = [f"{name} holds only 0 and 1" for name in self.binary_masks]
        lines += [f"{name} holds {value} at padding" for name, value in self.pad_ids.items()]
        lines += [f"column {column}, which a pooler reads, is not padding" for column in self.real_columns]
        return [*lines, "each row has a real token"] if self.nonempty else lines
