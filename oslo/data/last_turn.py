"""Puts a chat's last turn after its generation prompt, where the template's text for the whole chat does not.

gpt-oss's template strips the reasoning of an exchange's tool calls as soon as the answer is there, though the answer is
generated after it. DeepSeek-R1's opens the reasoning in its prompt, and never writes any.
"""

from oslo.data.chat_spans import Rendered, moved

_OPEN, _CLOSE = "<think>", "</think>"


def after_prompt(own: Rendered, prompt: str, header: str) -> Rendered:
    """`own` trains its last message alone. It comes back as it is if it needs no change, or none is known to be right.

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
