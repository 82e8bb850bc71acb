"""Real text that is on every machine, and that no calibration sees."""

import re
from pydoc_data.topics import topics

import numpy as np


def paragraphs(count: int, longest: int | None = None) -> list[str]:
    """A seeded sample of the prose paragraphs in Python's documentation, each shorter than `longest` characters."""
    found = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    prose = sorted(text for text in found if re.match(r"[A-Z][a-z]", text) and text.endswith("."))
    if longest is not None:
        prose = [text for text in prose if len(text) < longest]
    return [prose[index] for index in np.random.default_rng(0).choice(len(prose), count, replace=False)]


def corpora() -> dict[str, list[str]]:
    """1,000 texts of each kind. There are only about 800 paragraphs, so some repeat. No contender remembers a text."""
    distinct = paragraphs(800)
    sentences = [sentence for text in distinct for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)]
    return {"sentences": sentences[:1000], "paragraphs": (distinct * 2)[:1000]}
