"""Frame texts with a chat template, in the roles that sentence-transformers gives them."""

import datetime
import json
import re
from typing import Any, NoReturn

import jinja2.sandbox

from ..errors import Error, one_line
from .spec import Chat

# `transformers` has this tag to mark an assistant's words for training. It changes no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class ChatTemplate:
    """The template is a repository's own, so it runs in Jinja's sandbox, with the settings of `transformers`."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        try:
            self._template = environment.from_string(_GENERATION_TAG.sub(r"\1with\2", chat.template))
        except jinja2.TemplateError as error:
            raise Error(f"the chat template cannot be read: {one_line(error, 150)}") from None

    def render(self, text: str | tuple[str, str], prompt: str) -> str:
        turns = [("user", text)] if isinstance(text, str) else [("query", text[0]), ("document", text[1])]
        if prompt:
            turns.insert(0, ("system", prompt))
        messages = [{"role": role, "content": self._content(words)} for role, words in turns]
        usual = {"tools": None, "documents": None, "add_generation_prompt": False}
        try:
            return self._template.render(usual | self._chat.variables | {"messages": messages})
        except Exception as error:  # a template can raise anything
            raise Error(f"the chat template failed: {one_line(error, 150)}") from None

    def _content(self, words: str) -> str | list[dict[str, str]]:
        return [{"type": "text", "text": words}] if self._chat.is_structured else words


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
