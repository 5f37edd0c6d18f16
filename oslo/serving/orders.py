"""From a request to the tokens and settings that the workers get, with every check that needs the model."""

import secrets
from typing import Any

from oslo.data.chat_template import TemplateRefusal
from oslo.data.fields import FieldAccount
from oslo.data.messages import read_message
from oslo.distributed.random import derive_seed
from oslo.serving import protocol
from oslo.serving.errors import ApiError
from oslo.serving.served import Served

_CHARACTERS_PER_TOKEN = 64  # no more than this, so that a huge text is refused without being read


def rows(served: Served, texts: protocol.Texts, param: str, room: int, marks: bool = True) -> list[list[int]]:
    """Of tokens, each checked. `marks` are the tokenizer's special tokens."""
    given: Any = [texts] if isinstance(texts, str) or not texts or isinstance(texts[0], int) else texts
    found = []
    for one in given:
        if isinstance(one, str) and one and len(one) <= room * _CHARACTERS_PER_TOKEN:
            one = served.tokenizer(one, add_special_tokens=marks, verbose=False)["input_ids"]
        if len(one) > room:
            size = f"{len(one)} {'characters' if isinstance(one, str) else 'tokens'}"
            message = f"The {param} has {size}, and there is room for {room} tokens."
            raise ApiError(message, param, code="context_length_exceeded")
        if not one or min(one) < 0 or max(one) >= served.vocabulary:
            raise ApiError(f"The {param} must have at least one token, each from 0 to {served.vocabulary - 1}.", param)
        found.append(one)
    return found


def prompts(served: Served, request: protocol.CompletionRequest | protocol.ChatRequest) -> list[list[int]]:
    if isinstance(request, protocol.CompletionRequest):
        return rows(served, request.prompt, "prompt", served.context - 1)
    return rows(served, chat_prompt(served, request), "messages", served.context - 1, marks=False)


def chat_prompt(served: Served, request: protocol.ChatRequest) -> str:
    """The messages go through the form and the template that a training record's do."""
    try:
        messages = [read_message(one.model_dump(exclude_unset=True), FieldAccount())[0] for one in request.messages]
        template = served.chat_template(bool(request.tools))
    except ValueError as error:
        raise ApiError(f"The chat cannot be read: {error}", "messages") from None
    if request.tools and not template.writes_schemas:
        raise ApiError("The model's chat template does not write tools.", "tools", code="unsupported_parameter")
    if not template.writes_calls and any("tool_calls" in message for message in messages):
        raise ApiError("The model's chat template does not write tool calls.", "messages")
    try:
        return template.render(messages, request.tools, is_prompt=True)
    except TemplateRefusal as error:
        raise ApiError(f"The model's chat template refuses these messages: {error}", "messages") from None


def settings(served: Served, request: protocol.GenerationRequest, prompt: list[int], choice: int) -> dict[str, Any]:
    """The fields of an `Order`."""
    own, room = served.generation_config, served.context - (0 if served.is_encoder_decoder else len(prompt))
    wanted = getattr(request, "max_completion_tokens", None) or request.max_tokens
    if wanted and wanted > room:
        message = f"The prompt's {len(prompt)} tokens and {wanted} more exceed the context of {served.context}."
        raise ApiError(message, "max_tokens", code="context_length_exceeded")
    if not all(key.isdecimal() and len(key) < 10 and int(key) < served.vocabulary for key in request.logit_bias):
        raise ApiError(f"The keys of logit_bias must be tokens, from 0 to {served.vocabulary - 1}.", "logit_bias")

    def chosen(name: str, default: Any) -> Any:
        values = getattr(request, name, None), getattr(own, name)
        return next((value for value in values if value is not None), default)

    samples = own.do_sample or request.n > 1 or {"temperature", "top_p", "top_k"} & request.model_fields_set
    temperature, ends = chosen("temperature", 1.0) if samples else 0.0, own.eos_token_id
    seed = secrets.randbits(62) if request.seed is None else request.seed
    return {
        "prompt": prompt,
        "max_tokens": wanted or (min(room, 16) if isinstance(request, protocol.CompletionRequest) else room),
        "end_tokens": tuple(ends) if isinstance(ends, list) else () if ends is None else (ends,),
        "seed": derive_seed(seed, choice) if choice else seed % 2**64,
        "temperature": temperature if temperature >= 1e-5 else 0.0,
        **{
            name: chosen(name, off)
            for name, off in (("top_k", 0), ("top_p", 1.0), ("min_p", 0.0), ("repetition_penalty", 1.0))
        },
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": request.frequency_penalty,
        "logit_bias": {int(key): value for key, value in request.logit_bias.items()},
    }
