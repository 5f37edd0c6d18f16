"""Divides a chat into the sequences that train each of its turns in the context in which it would be generated.

Many templates write a turn otherwise once the chat has gone on: they strip its reasoning, or the part of the generation
prompt that opens it. Such a turn ends a sequence, in which it is the last and so is written in full. In the sequences
that follow it is context, as it is for a model that is being prompted.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

from oslo.data.chat_spans import OTHER_TEMPLATE, ChatRenderer, Rendered, moved
from oslo.data.messages import Chat, Message

_OPEN, _CLOSE = "<think>", "</think>"
_KNOWN_ROLES = {"system", "user", "assistant", "tool", "ipython"}
# Each is the end of a sentence that begins with a number of records.
_DIVIDED = (
    "are divided into several sequences, each of which counts as a record here, because the chat template rewrites "
    "earlier turns. So each turn is trained as it would be generated."
)
_NOT_DIVIDED = (
    "are trained as one sequence, though their earlier turns would be generated after other text, because the chat "
    f"template cannot write those turns alone. {OTHER_TEMPLATE}"
)
_LOSSES = {
    "reasoning": f"lose reasoning, which the chat template does not write even in a last turn. {OTHER_TEMPLATE}",
    "call": f"lose tool calls, which the chat template does not write in that place. {OTHER_TEMPLATE}",
    "content": f"lose text of an assistant's, which the chat template does not write in that place. {OTHER_TEMPLATE}",
}


def sequences_of(chat: Chat, renderer: ChatRenderer, is_too_long: Callable[[str], bool]) -> list[Rendered]:
    """Each trained turn is trained in exactly one of them.

    Args:
        is_too_long: whether a prompt leaves no room for an answer. The turns after such a prompt get no sequences.
    """
    whole = renderer.render(chat)
    turns = _Turns(chat, renderer)
    found = [whole]
    try:
        if not all(turns.stands_in(whole, index) for index in _one_of_each_kind(whole)):
            found = [turns.together(group) for group in turns.groups(is_too_long)]
    except ValueError:
        found = [whole._replace(remarks=whole.remarks | {_NOT_DIVIDED})]
    remarks = _remarks(chat, found)
    return [one._replace(remarks=one.remarks | remarks, unused=whole.unused) for one in found]


def _remarks(chat: Chat, sequences: list[Rendered]) -> set[str]:
    roles = {message["role"] for message in chat.messages} - _KNOWN_ROLES
    remarks = {f"have a message of the unknown role {role[:40]!r}, which is not trained." for role in roles}
    if len(sequences) > 1:
        remarks.add(_DIVIDED)
    start = 0  # of the messages that no earlier sequence has
    for sequence in sequences:
        for index, fields in sequence.lost.items():
            role = chat.messages[index]["role"]
            if index >= start and role == "assistant":
                remarks |= {_LOSSES[field] for field in fields if chat.trained[index] or field != "reasoning"}
            elif index >= start and fields != {"blank"}:
                remarks.add(f"lose a message of the role {role[:40]!r}, which the chat template leaves out.")
        start = len(sequence.chat.messages)
    return remarks


class _Turns:
    """A chat's trained turns, each known by its message's index."""

    def __init__(self, chat: Chat, renderer: ChatRenderer) -> None:
        self._chat = chat
        self._renderer = renderer
        self._prompt = functools.cache(functools.partial(renderer.prompt, chat))
        self._alone: dict[int, Rendered] = {}

    def _render(self, indices: Sequence[int]) -> Rendered:
        messages = self._chat.messages[: indices[-1] + 1]
        chosen = set(indices)
        trained = [index in chosen for index in range(len(messages))]
        return self._renderer.render(self._chat._replace(messages=messages, trained=trained))

    def alone(self, index: int) -> Rendered:
        """The sequence that ends with the turn, and trains no other."""
        if index not in self._alone:
            own, prompt = self._render([index]), self._prompt(index)
            self._alone[index] = _after_prompt(own, prompt, self._renderer.header(self._chat)) if prompt else own
        return self._alone[index]

    def together(self, indices: Sequence[int]) -> Rendered:
        """The sequence that trains these turns, and ends with the last of them."""
        return self.alone(indices[0]) if len(indices) == 1 else self._render(indices)

    def stands_in(self, longer: Rendered, index: int) -> bool:
        """Whether a sequence with more turns has all of this one, after the prompt that it would answer."""
        prompt = self._prompt(index)
        if prompt is None:  # so no model is ever asked for this turn
            return True
        lost = longer.lost.get(index, set())
        if not lost and longer.text.startswith(prompt):
            return True
        # What the template changes even in a last turn, no division can mend.
        own = self.alone(index)
        kept = os.path.commonprefix([prompt, own.text])  # noqa: RUF071
        return lost <= own.lost.get(index, set()) and longer.text.startswith(kept)

    def groups(self, is_too_long: Callable[[str], bool]) -> Iterator[Sequence[int]]:
        """The runs of turns that can share a sequence."""
        group: list[int] = []
        for index in itertools.compress(itertools.count(), self._chat.trained):
            if group and (self.alone(index).is_joined or not self.stands_in(self.alone(index), group[-1])):
                yield group
                group = []
            group.append(index)
            # After a tool's result, the prompt may have reasoning that later ones lose.
            follows_user = self._chat.messages[index - 1]["role"] == "user"
            if follows_user and is_too_long(self._prompt(index) or ""):
                break
        yield group


def _one_of_each_kind(whole: Rendered) -> list[int]:
    """The first of each kind among the trained turns. The last message counts only if the text lacks anything.

    To render the prompt of every turn would take quadratic time. A template treats two turns alike if they have the
    same parts and lose the same, and so do the messages since the user's last.
    """
    chat = whole.chat
    first: dict[object, int] = {}
    exchange: frozenset[object] = frozenset()
    previous = None
    for index, message in enumerate(chat.messages if whole.lost else chat.messages[:-1]):
        kind = (_parts_of(message), frozenset(whole.lost.get(index, ())))
        if chat.trained[index]:
            first.setdefault((kind, previous, exchange), index)
        exchange = frozenset([kind]) if message["role"] == "user" else exchange | {kind}
        previous = kind
    return list(first.values())


def _parts_of(message: Message) -> tuple[object, ...]:
    given = frozenset(key for key, value in message.items() if value)
    return message["role"], given, _CLOSE in message["content"]


def _after_prompt(own: Rendered, prompt: str, header: str) -> Rendered:
    """Puts the one turn that `own` trains after its generation prompt, where the whole chat's text does not.

    gpt-oss's template strips the reasoning of an exchange's tool calls as soon as the answer is there, though the
    answer is generated after it. DeepSeek-R1's opens the reasoning in its prompt, and never writes any. `own` comes
    back as it is if it needs no change, or none is known to be right.

    Args:
        header: the text with which the template opens a turn of the assistant's.
    """
    if not own.spans:
        return own
    return _with_reasoning(own, prompt) or _with_history(own, prompt, header) or own


def _with_reasoning(own: Rendered, prompt: str) -> Rendered | None:
    index = len(own.chat.messages) - 1
    message, lost = own.chat.messages[index], own.lost.get(index, set())
    start, end = own.spans[0][0], own.spans[-1][1]
    if "reasoning" not in lost or not prompt.rstrip().endswith(_OPEN) or _CLOSE in own.text[start:]:
        return None
    inline = message["content"].rpartition(_CLOSE)[0].strip().removeprefix(_OPEN)
    reasoning = (message.get("reasoning_content") or inline).strip()
    text = f"{prompt}{reasoning}\n{_CLOSE}\n\n{own.text[start:end].lstrip()}"
    spans = [(len(prompt), len(text))]
    return own._replace(text=text + own.text[end:], spans=spans, lost={index: lost - {"reasoning"}}, is_joined=True)


def _with_history(own: Rendered, prompt: str, header: str) -> Rendered | None:
    index = len(own.chat.messages) - 1
    start = own.spans[0][0]
    in_prompt, in_own = prompt.rfind(header), own.text.rfind(header, 0, start)
    if min(in_prompt, in_own) < 0 or own.text.startswith(prompt[:in_prompt]):
        return None
    if not prompt.startswith(own.text[in_own:start].rstrip(), in_prompt):  # it is another turn's header
        return None
    text = prompt[:in_prompt] + own.text[in_own:]
    spans = moved(own.spans, in_own, in_prompt - in_own)
    return own._replace(text=text, spans=spans, lost={index: own.lost.get(index, set())}, is_joined=True)
