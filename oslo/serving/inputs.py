"""From an HTTP request to the work that the replicas get, with every check that needs the model."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import GenerationConfig

from oslo.checkpoint.generation import stop_tokens
from oslo.distributed.random import derive_seed
from oslo.inference import generation_settings, processors
from oslo.inference.embedding import Embedding
from oslo.inference.request import Request
from oslo.serving import protocol
from oslo.serving.answer import AnswerWriter
from oslo.serving.errors import ApiError
from oslo.serving.replies import ChatReply, CompletionReply, Echo, Reply
from oslo.serving.responses_protocol import ResponsesRequest
from oslo.serving.responses_reply import ResponsesReply
from oslo.serving.served import Served
from oslo.serving.text import EndStrings, StopStrings, TokenDecoder

_CHARACTERS_PER_TOKEN = 64  # no more than this, so that a huge text is refused without being read
_COMPLETION_TOKENS = 16  # OpenAI's default
_EMBEDDED_TOKENS = 4096  # in one call of the model, with padding, unless a row is longer
MOST_PROMPT_LOGPROBS = 2**21  # in one reply, counting the alternatives


class Generation(NamedTuple):
    """The requests do not have their ids yet."""

    choices: list[tuple[Request, AnswerWriter]]
    answers_per_prompt: int
    reply: Reply


def as_list(texts: protocol.Texts) -> list[Any]:
    """Of texts, or of lists of tokens."""
    is_single = isinstance(texts, str) or not texts or isinstance(texts[0], int)
    return [texts] if is_single else list(texts)


def rows(served: Served, texts: protocol.Texts, param: str, room: int, adds_special: bool = True) -> list[list[int]]:
    """Of tokens, each checked."""
    found = []
    for one in as_list(texts):
        if isinstance(one, str) and one and len(one) <= room * _CHARACTERS_PER_TOKEN:
            one = served.tokenizer(one, add_special_tokens=adds_special, verbose=False)["input_ids"]
        if len(one) > room:
            size = f"{len(one)} {'characters' if isinstance(one, str) else 'tokens'}"
            message = f"The {param} has {size}, and there is room for {room} tokens."
            raise ApiError(message, param, code="context_length_exceeded")
        if not one or min(one) < 0 or max(one) >= served.vocabulary:
            raise ApiError(f"The {param} must have at least one token, each from 0 to {served.vocabulary - 1}.", param)
        found.append(one)
    return found


def completion(served: Served, asked: protocol.CompletionRequest) -> Generation:
    scores_prompt = asked.echo and asked.logprobs is not None
    if scores_prompt and served.is_encoder_decoder:
        raise ApiError("An encoder-decoder gives its prompt no log-probabilities. Leave out echo.", "echo")
    prompts = rows(served, asked.prompt, "prompt", served.context - 1)
    logprobs_count = asked.n * sum(map(len, prompts)) * (1 + (asked.logprobs or 0))
    if scores_prompt and logprobs_count > MOST_PROMPT_LOGPROBS:
        message = f"The prompts come to {logprobs_count} log-probabilities, and the limit is {MOST_PROMPT_LOGPROBS}."
        raise ApiError(message, "logprobs")
    choices = []
    echoes = []
    special_stops = _named_in(asked.stop, served.special_tokens)
    for given, prompt in zip(as_list(asked.prompt), prompts, strict=True):
        echo = ""
        if asked.echo:
            echo = given if isinstance(given, str) else str(served.tokenizer.decode(given))
        first = _request(served, asked, prompt, asked.max_tokens, _COMPLETION_TOKENS)
        first = dataclasses.replace(first, top_logprobs=asked.logprobs, scores_prompt=scores_prompt)
        before = () if served.is_encoder_decoder else prompt
        for request in _with_seeds(first, asked):
            decoder = None if asked.max_tokens == 0 else TokenDecoder(served.tokenizer, served.special_tokens, before)
            choices.append((request, _writer(asked, decoder, special_stops, _end_strings(served, request, before))))
            echoes.append(Echo(prompt, echo))
    logprobs = None if asked.logprobs is None else served.logprob_writer
    return Generation(choices, asked.n, CompletionReply(served.variant(asked).name, asked, logprobs, echoes))


def chat(served: Served, asked: protocol.ChatRequest) -> Generation:
    variant = served.variant(asked)
    chat_prompt = variant.chat_format.prompt(asked)
    if chat_prompt.grammar is not None and served.constraints is None:
        message = "Holding an answer to a schema needs a tokenizer of the tokenizers library, which this model lacks."
        raise ApiError(message, "response_format", code="unsupported_parameter")
    (prompt,) = rows(served, chat_prompt.text, "messages", served.context - 1, adds_special=False)
    first = _request(served, asked, prompt, asked.max_completion_tokens or asked.max_tokens, served.context)
    end_tokens = first.end_tokens
    if variant.end_of_turn is not None and variant.end_of_turn not in end_tokens:
        end_tokens += (variant.end_of_turn,)
    top_logprobs = asked.top_logprobs if asked.logprobs else None
    rules = processors.rules_of(served.generation_configs[variant.adapter], chat_prompt.grammar is not None)
    first = dataclasses.replace(
        first, end_tokens=end_tokens, grammar=chat_prompt.grammar, top_logprobs=top_logprobs, rules=rules
    )

    hidden = {token: text for token, text in served.special_tokens.items() if not chat_prompt.is_marker(text)}
    if chat_prompt.grammar is None:  # under which an end token may be part of the text
        hidden |= {token: served.special_tokens.get(token, "") for token in end_tokens}
    special_stops = _named_in(asked.stop, hidden)
    before = prompt if asked.continue_final_message else ()
    choices = []
    for request in _with_seeds(first, asked):
        decoder = TokenDecoder(served.tokenizer, hidden, before)
        writer = _writer(asked, decoder, special_stops, _end_strings(served, request, prompt))
        writer.parser = chat_prompt.new_parser(asked.tools)
        writer.stops_at_call = not asked.parallel_tool_calls
        choices.append((request, writer))
    logprobs = served.logprob_writer if asked.logprobs else None
    return Generation(choices, asked.n, ChatReply(variant.name, asked, logprobs, prompt))


def response(served: Served, asked: ResponsesRequest) -> Generation:
    as_chat = asked.as_chat()
    generation = chat(served, as_chat)
    ((request, _),) = generation.choices
    logprobs = served.logprob_writer if as_chat.logprobs else None
    return generation._replace(reply=ResponsesReply(served.variant(asked).name, asked, request, logprobs))


def embeddings(served: Served, asked: protocol.EmbeddingRequest) -> list[tuple[list[int], Embedding]]:
    """The calls of the model, each with the places of its rows in the input."""
    if asked.dimensions not in (None, served.width):
        message = f"This server does not support dimensions other than the model's {served.width}."
        raise ApiError(message, "dimensions", code="unsupported_parameter")
    recipe = served.recipe
    given = as_list(asked.input)
    is_text = isinstance(given[0], str)
    texts = [text and recipe.text_for(text) for text in given] if is_text else given
    tokens = rows(served, texts, "input", min(served.context, served.most_embedded_tokens))
    batches: list[list[int]] = []
    for place in sorted(range(len(tokens)), key=lambda place: len(tokens[place])):  # so that little is padding
        length = len(tokens[place])
        fits = batches and (len(batches[-1]) + 1) * length <= _EMBEDDED_TOKENS
        if not (fits and (served.pads_embeddings or len(tokens[batches[-1][0]]) == length)):
            batches.append([])
        batches[-1].append(place)
    unpooled = recipe.unpooled_tokens if is_text else 0
    work = Embedding([], recipe.pooling, served.variant(asked).adapter, unpooled, recipe.dimensions)
    return [(batch, dataclasses.replace(work, rows=[tokens[place] for place in batch])) for batch in batches]


def _writer(
    asked: protocol.GenerationRequest,
    decoder: TokenDecoder | None,
    special_stops: dict[int, str],
    ends: EndStrings | None,
) -> AnswerWriter:
    stops = StopStrings(asked.stop, special_stops)
    tokens = frozenset(asked.stop_token_ids)
    return AnswerWriter(decoder, stops, ends=ends, stop_tokens=tokens, gives_tokens=asked.return_token_ids)


def _named_in(stops: list[str], texts: dict[int, str]) -> dict[int, str]:
    """The tokens whose text is in a stop string."""
    return {token: text for token, text in texts.items() if text and any(text in stop for stop in stops)}


def _end_strings(served: Served, request: Request, before: Sequence[int]) -> EndStrings | None:
    """None under a schema, whose value they would cut."""
    strings = generation_settings.stop_strings(served.generation_configs[request.adapter])
    return EndStrings(strings, served.tokenizer, before) if strings and request.grammar is None else None


def _with_seeds(first: Request, asked: protocol.GenerationRequest) -> list[Request]:
    """The `n` answers to one prompt."""
    if asked.seed is None:
        return [first] * asked.n
    seeds = [asked.seed % 2**64, *(derive_seed(asked.seed, choice) for choice in range(1, asked.n))]
    return [dataclasses.replace(first, seed=seed) for seed in seeds]


def _request(
    served: Served, asked: protocol.GenerationRequest, prompt: list[int], max_tokens: int | None, default_tokens: int
) -> Request:
    room = served.context if served.is_encoder_decoder else served.context - len(prompt)
    if max_tokens is not None and max_tokens > room:
        message = f"The prompt's {len(prompt)} tokens and {max_tokens} more exceed the context of {served.context}."
        raise ApiError(message, "max_tokens", code="context_length_exceeded")
    if not all(key.isdecimal() and len(key) < 10 and int(key) < served.vocabulary for key in asked.logit_bias):
        raise ApiError(f"The keys of logit_bias must be tokens, from 0 to {served.vocabulary - 1}.", "logit_bias")
    if not all(0 <= token < served.vocabulary for token in asked.stop_token_ids):
        raise ApiError(f"stop_token_ids must be tokens, from 0 to {served.vocabulary - 1}.", "stop_token_ids")
    adapter = served.variant(asked).adapter
    own = served.generation_configs[adapter]
    if max_tokens is None:
        max_tokens = min(room, _own_max_tokens(own, 1 if served.is_encoder_decoder else len(prompt)) or default_tokens)

    def setting(name: str, default: Any) -> Any:
        return next(value for value in (getattr(asked, name), getattr(own, name), default) if value is not None)

    samples = own.do_sample or asked.n > 1 or {"temperature", "top_p", "top_k", "min_p"} & asked.model_fields_set
    temperature = setting("temperature", 1.0) if samples else 0.0
    return Request(
        id=0,
        prompt=prompt,
        max_tokens=max_tokens,
        end_tokens=tuple(stop_tokens(own)),
        adapter=adapter,
        cache_key=asked.prompt_cache_key,
        ignores_end_tokens=asked.ignore_eos,
        temperature=temperature if temperature >= 1e-5 else 0.0,
        top_k=setting("top_k", generation_settings.DEFAULT_TOP_K),
        top_p=setting("top_p", 1.0),
        min_p=setting("min_p", 0.0),
        repetition_penalty=setting("repetition_penalty", 1.0),
        presence_penalty=asked.presence_penalty,
        frequency_penalty=asked.frequency_penalty,
        logit_bias={int(key): value for key, value in asked.logit_bias.items()},
        rules=processors.rules_of(own, has_grammar=False),
    )


def _own_max_tokens(config: GenerationConfig, tokens_before: int) -> int | None:
    if config.max_new_tokens is not None or config.max_length is None:
        return config.max_new_tokens
    if tokens_before >= config.max_length:
        message = f"The prompt fills the generation config's max_length of {config.max_length}. Give max_tokens."
        raise ApiError(message, "max_tokens", code="context_length_exceeded")
    return config.max_length - tokens_before
