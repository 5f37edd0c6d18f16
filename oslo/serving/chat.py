"""From a chat request to its prompt, and to how its answers are constrained and parsed."""

import functools
import json
import secrets
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from oslo.data.chat_template import ChatTemplate, TemplateRefusal
from oslo.data.fields import FieldAccount
from oslo.data.messages import Message, read_message
from oslo.serving import grammar, protocol
from oslo.serving.errors import ApiError
from oslo.serving.message_parser import MessageParser
from oslo.serving.response_templates import FORCED_CALL, ResponseTemplate, is_derived, reasoning_of, response_template

_KEPT_TEMPLATES = 16  # each set of `chat_template_kwargs` has its own
_REASONING_SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn it off
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    grammar: str | None = None
    response_template: ResponseTemplate | None = None
    parser_prefix: str = ""

    def new_parser(self, tools: list[dict[str, Any]]) -> MessageParser | None:
        if self.response_template is None:
            return None
        return MessageParser(self.response_template, self.parser_prefix, tools)

    def is_marker(self, special_token: str) -> bool:
        """Whether the parser must see this token, which a client would not."""
        return special_token in self._markers

    @functools.cached_property
    def _markers(self) -> str:
        fields = self.response_template["fields"] if self.response_template else {}
        return json.dumps(fields, ensure_ascii=False).replace("\\", "")


class ChatFormat:
    """The messages go through the form and the template that a training record's do."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._template = functools.lru_cache(_KEPT_TEMPLATES)(self._new_template)
        self._response_template = functools.lru_cache(_KEPT_TEMPLATES)(functools.partial(response_template, tokenizer))

    def prompt(self, request: protocol.ChatRequest) -> ChatPrompt:
        try:
            messages = [read_message(one.as_record(), FieldAccount())[0] for one in request.messages]
            template = self._template_for(request)
        except (ValueError, RecursionError, ArithmeticError) as error:
            raise ApiError(f"The chat cannot be read: {error}", "messages") from None
        if request.tools and not template.writes_schemas:
            raise ApiError("The model's chat template does not write tools.", "tools", code="unsupported_parameter")
        if not template.writes_calls and any("tool_calls" in message for message in messages):
            raise ApiError("The model's chat template does not write tool calls.", "messages")
        try:
            text = _render(template, messages, request)
        except (TemplateRefusal, RecursionError, ArithmeticError) as error:
            raise ApiError(f"The model's chat template refuses these messages: {error}", "messages") from None
        if request.reasoning_effort == "none" and _opened_reasoning(template, text, ""):
            message = "The model's chat template has no way to turn its reasoning off."
            raise ApiError(message, "reasoning_effort", code="unsupported_parameter")

        if request.forced_functions:
            schemas = {one["name"]: one.get("parameters") or _NO_ARGUMENTS for one in request.forced_functions}
            return ChatPrompt(text, grammar.call_grammar(schemas), FORCED_CALL)
        if request.response_format is not None:
            return ChatPrompt(text, grammar.json_grammar(request.response_format.answer_schema))
        return self._parsed_prompt(text, template, request, messages[-1])

    def _parsed_prompt(
        self, text: str, template: ChatTemplate, request: protocol.ChatRequest, last: Message
    ) -> ChatPrompt:
        found = self._response_template(template, request.may_call)
        if request.may_call and "tool_calls" not in (found or {}).get("fields", ()):
            raise ApiError(
                'oslo does not know how this model writes tool calls. Set tool_choice to "required", a function or '
                '"none", or give its tokenizer a response_template.',
                "tool_choice",
                code="unsupported_parameter",
            )
        if found is None or not is_derived(found):
            return ChatPrompt(text, None, found, text)
        begun = last["content"] if request.continue_final_message else ""
        return ChatPrompt(text, None, found, _opened_reasoning(template, text, begun))

    def _template_for(self, request: protocol.ChatRequest) -> ChatTemplate:
        has_tools = bool(request.tools)
        plain = self._template(has_tools, "{}")
        variables = request.chat_template_kwargs | _variables_for_effort(plain, request.reasoning_effort)
        # The others change nothing in the text, and could be taken for arguments of the renderer.
        used = {name: value for name, value in variables.items() if plain.reads(name)}
        return self._template(has_tools, json.dumps(used))

    def _new_template(self, has_tools: bool, variables: str) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, has_tools, json.loads(variables))


def _variables_for_effort(template: ChatTemplate, effort: str | None) -> dict[str, Any]:
    """OpenAI's default is "medium", which therefore asks nothing of a template that has no levels."""
    has_levels = template.reads("reasoning_effort")
    if effort == "none" and (template.reads("enable_thinking") or not has_levels):
        return dict.fromkeys(_REASONING_SWITCHES, False)
    if effort is not None and has_levels:
        return {"reasoning_effort": effort}
    if effort in (None, "medium"):
        return {}
    message = "The model's chat template has no reasoning_effort."
    raise ApiError(message, "reasoning_effort", code="unsupported_parameter")


def _opened_reasoning(template: ChatTemplate, prompt: str, begun: str) -> str:
    """The marker that opens the reasoning, if the answer starts within it. `begun` is a message that is continued."""
    marks = reasoning_of(template)
    if marks is None:
        return ""
    is_left_open = begun.rfind(marks.opening) > begun.rfind(marks.closing)
    return marks.opening if is_left_open or prompt.rstrip().endswith(marks.opening.rstrip()) else ""


def _render(template: ChatTemplate, messages: list[Message], request: protocol.ChatRequest) -> str:
    if not request.continue_final_message:
        return template.render(messages, request.tools, is_prompt=request.add_generation_prompt is not False)
    end = secrets.token_hex(16)  # shows where the content ends, whatever the template adds or trims
    last = messages[-1] | {"content": messages[-1]["content"] + end}
    text, found, _ = template.render([*messages[:-1], last], request.tools).partition(end)
    if not found:
        raise TemplateRefusal("it leaves out the content of the last one, so that cannot be continued.")
    return text
