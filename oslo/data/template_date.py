"""The date that a chat template writes with `strftime_now`, held still so that records keep their tokens."""

import datetime
from collections.abc import Callable
from typing import Any, cast

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

# Each conversation's text, and its spans in `{% generation %}` blocks. transformers annotates it as returning a string.
Rendering = tuple[list[str], list[list[tuple[int, int]]]]
render_chats = cast(Callable[..., Rendering], render_jinja_template)

_MISSING = "oslo has no date in the format "
# transformers passes a template no function, only data. So a macro takes the place of its own, and reads a table.
_MACRO = (
    "{% macro strftime_now(format) %}"
    f"{{{{ oslo_dates[format] if format in oslo_dates else raise_exception({_MISSING!r} ~ format) }}}}"
    "{% endmacro %}\n"
)


def today() -> datetime.date:
    """By the clock that `apply_chat_template` reads."""
    (text,), _ = render_chats([[]], chat_template="{{ strftime_now('%Y-%m-%d') }}")
    return datetime.date.fromisoformat(text)


class StoppedClock:
    """Renders templates as they would be at the start of one day."""

    def __init__(self, date: datetime.date) -> None:
        self.date = date
        self._dates: dict[str, str] = {}  # by the formats that have been asked for

    def render(self, conversations: list[Any], chat_template: str, **options: Any) -> Rendering:
        """As `render_jinja_template`."""
        options["oslo_dates"] = self._dates
        while True:
            try:
                return render_chats(conversations, chat_template=_MACRO + chat_template, **options)
            except TemplateError as error:
                format = str(error).removeprefix(_MISSING)
                if format == str(error) or format in self._dates:
                    raise
                self._dates[format] = self.date.strftime(format)
