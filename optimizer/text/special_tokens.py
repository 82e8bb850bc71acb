"""Add the start or end token that a tokenizer's config asks for, where its tokenizer.json lacks it.

`transformers` 5 follows tokenizer.json alone. Such a model was trained with the token, and may pool that very one.
"""

from collections.abc import Mapping
from typing import Any

from tokenizers import Encoding, Tokenizer, processors

from ..errors import Unsupported


def add_start_and_end(tokenizer: Tokenizer, config: Mapping[str, Any]) -> list[str]:
    """Edit the tokenizer, and return a note on each token that was added. `config` has the tokens as strings."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    single, pair = _template(tokenizer, tokenizer.encode("a")), _template(tokenizer, tokenizer.encode("a", "a"))
    notes = []
    for side, key, edge in (("start", "bos", 0), ("end", "eos", -1)):
        token = config.get(f"{key}_token")
        if not config.get(f"add_{key}_token") or not token or single[edge][0] == token:
            continue
        if tokenizer.token_to_id(token) is None:
            raise Unsupported(f"the tokenizer's config asks for the {side} token {token}, which its vocabulary lacks")
        single, pair = (_beside_each_text(pieces, token, before=side == "start") for pieces in (single, pair))
        notes.append(f"texts get the {side} token {token}, which the tokenizer's config asks for and its file lacks")
    if notes:
        # A token such as "<|end:1|>" would be misread in a template, so each goes by its id.
        ids = {name: tokenizer.token_to_id(name) for name, _ in (*single, *pair) if name not in ("$A", "$B")}
        templates = [[f"{f't{ids[name]}' if name in ids else name}:{kind}" for name, kind in x] for x in (single, pair)]
        special = [{"id": f"t{number}", "ids": [number], "tokens": [name]} for name, number in ids.items()]
        tokenizer.post_processor = processors.TemplateProcessing(templates[0], templates[1], special)
    return notes


def _template(tokenizer: Tokenizer, encoding: Encoding) -> list[tuple[str, int]]:
    """What the post-processor puts around the texts, whichever kind it is: each piece with its type id."""
    pieces: list[tuple[str, int]] = []
    for number, is_special, kind, sequence in zip(
        encoding.ids, encoding.special_tokens_mask, encoding.type_ids, encoding.sequence_ids
    ):
        if is_special:
            pieces.append((str(tokenizer.id_to_token(number)), kind))
        elif (name := "$B" if sequence else "$A") not in dict(pieces):
            pieces.append((name, kind))
    return pieces


def _beside_each_text(pieces: list[tuple[str, int]], token: str, before: bool) -> list[tuple[str, int]]:
    added = []
    for name, kind in pieces:
        if name not in ("$A", "$B"):
            added.append((name, kind))
        else:
            added += [(token, kind), (name, kind)] if before else [(name, kind), (token, kind)]
    return added
