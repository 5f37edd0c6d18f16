"""The routes."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from oslo.serving import guards, inputs, protocol, replies
from oslo.serving.answer import Delta
from oslo.serving.config import DeployConfig
from oslo.serving.dispatcher import Dispatcher
from oslo.serving.errors import ApiError
from oslo.serving.exchange import Exchange
from oslo.serving.metrics import Metrics
from oslo.serving.served import Served
from oslo.serving.worker import Embedding

_EMBEDDED_TOKENS = 4096  # in one call of the model, with padding, unless a row is longer
_MOST_INPUTS = 2048

Handler = Callable[[Any, Exchange], Awaitable[Response]]  # takes its route's kind of request


def api_key_of(config: DeployConfig) -> str | None:
    return config.api_key or os.environ.get("OSLO_API_KEY") or None


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


class Api:
    def __init__(self, config: DeployConfig, served: Served, dispatcher: Dispatcher) -> None:
        self._config = config
        self._served = served
        self._dispatcher = dispatcher
        self._metrics = Metrics(dispatcher)
        self._key = api_key_of(config)
        self._created = int(time.time())

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        prefix = self._config.endpoint_prefix
        posts: dict[str, tuple[str, type[protocol.ModelRequest], Handler]] = {
            "completions": ("completions", protocol.CompletionRequest, self._complete),
            "chat": ("chat/completions", protocol.ChatRequest, self._chat),
            "embedding": ("embeddings", protocol.EmbeddingRequest, self._embed),
        }
        for route, (path, kind, answer) in posts.items():
            app.add_route(f"{prefix}/v1/{path}", partial(self._post, route, kind, answer), ["POST"])
        app.add_route(f"{prefix}/v1/models", self._models)
        app.add_route(f"{prefix}/v1/models/{{name:path}}", self._models)
        for root in {"", prefix}:
            app.add_route(f"{root}/health", self._health)
            app.add_route(f"{root}/metrics", self._figures)
        for error_class in (ApiError, HTTPException, Exception):
            app.add_exception_handler(error_class, self._refuse)
        return app

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            where = f"The API is at {self._config.endpoint_prefix}/v1."
            error = ApiError(f"{error.detail}: {request.method} {request.url.path}. {where}", status=error.status_code)
        if not isinstance(error, ApiError):
            error = ApiError("The server failed. Its log says why.", status=500)
        return _json(error.body, error.status, error.headers)

    async def _health(self, request: Request) -> Response:
        ready = sum(replica.is_ready and replica.group.is_running for replica in self._dispatcher.replicas)
        return _json({"status": "ok" if ready else "restarting", "replicas_ready": ready}, 200 if ready else 503)

    async def _figures(self, request: Request) -> Response:
        guards.check_caller(request, self._key)
        figures = prometheus_client.generate_latest(self._metrics.registry)
        return Response(figures, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        guards.check_caller(request, self._key)
        name = request.path_params.get("name")
        if name:
            return _json(self._card(self._served.variant(protocol.ModelRequest(model=name)).name))
        return _json({"object": "list", "data": [self._card(name) for name in self._served.names]})

    def _card(self, name: str) -> replies.Body:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "oslo"}
        return card | {"description": self._config.description, "max_context": self._served.context}

    async def _post(self, route: str, kind: type[protocol.ModelRequest], answer: Handler, request: Request) -> Response:
        exchange = Exchange(request, route, self._dispatcher, self._metrics)
        try:
            guards.check_caller(request, self._key)
            if route not in self._served.routes:
                message = f"This server does not serve {route}, only {' and '.join(sorted(self._served.routes))}."
                raise ApiError(message, status=404, code="route_not_served")
            asked = await asyncio.to_thread(kind.parse, await guards.read_body(request, self._config.max_body_bytes))
            self._served.variant(asked)  # an unknown model is the first fault to report
            response = await answer(asked, exchange)
        except BaseException as error:
            exchange.end(error.status if isinstance(error, ApiError) else 500)
            raise
        if not isinstance(response, StreamingResponse):
            exchange.end(200)
        return response

    def _check_count(self, count: int, limit: int, param: str) -> None:
        if count > limit:
            raise ApiError(f"The request comes to {count} pieces of work, and the limit is {limit}.", param)

    async def _complete(self, asked: protocol.CompletionRequest, exchange: Exchange) -> Response:
        self._check_count(asked.n * len(inputs.as_list(asked.prompt)), self._config.max_queue, "n")
        return await _generate(asked, await asyncio.to_thread(inputs.completion, self._served, asked), exchange)

    async def _chat(self, asked: protocol.ChatRequest, exchange: Exchange) -> Response:
        self._check_count(asked.n, self._config.max_queue, "n")
        return await _generate(asked, await asyncio.to_thread(inputs.chat, self._served, asked), exchange)

    async def _embed(self, asked: protocol.EmbeddingRequest, exchange: Exchange) -> Response:
        served = self._served
        variant = served.variant(asked)
        self._check_count(len(inputs.as_list(asked.input)), _MOST_INPUTS, "input")
        rows = await asyncio.to_thread(inputs.rows, served, asked.input, "input", served.context)
        batches: list[list[int]] = []
        for place in sorted(range(len(rows)), key=lambda place: len(rows[place])):  # so that little is padding
            if not batches or (len(batches[-1]) + 1) * len(rows[place]) > _EMBEDDED_TOKENS:
                batches.append([])
            batches[-1].append(place)
        self._check_count(len(batches), self._config.max_queue, "input")
        for batch in batches:
            exchange.add_embedding(Embedding([rows[place] for place in batch], served.pooling, variant.adapter))
        exchange.prompt_tokens = sum(map(len, rows))
        exchange.submit()
        found: dict[int, np.ndarray] = {}
        async for index, vectors in exchange.vectors():
            found |= zip(batches[index], vectors, strict=True)
        vectors = np.stack([found[place] for place in range(len(rows))])
        if not np.isfinite(vectors).all():
            raise ApiError("The model failed on this input. Its hidden states are not finite.", status=500)
        return _json(replies.embeddings(variant.name, vectors, asked.encoding_format, exchange.prompt_tokens))


async def _generate(asked: protocol.GenerationRequest, generation: inputs.Generation, exchange: Exchange) -> Response:
    for request, answer in generation.choices:
        exchange.add_generation(request, answer)
    exchange.prompt_tokens = generation.prompt_tokens
    exchange.submit()
    deltas = exchange.deltas()
    if asked.stream:
        first = await anext(deltas)  # until here, a failure can still have its own status
        events = _events(generation.reply, exchange, first, deltas, asked.stream_options.include_usage)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")
    answers = [Delta() for _ in generation.choices]
    async for index, delta in deltas:
        answers[index].extend(delta)
    counts = replies.usage(exchange.prompt_tokens, exchange.completion_tokens)
    return await asyncio.to_thread(lambda: _json(generation.reply.whole(answers, counts)))  # logprobs may be many


async def _events(
    reply: replies.Reply,
    exchange: Exchange,
    first: tuple[int, Delta],
    rest: AsyncIterator[tuple[int, Delta]],
    includes_usage: bool,
) -> AsyncIterator[str]:
    status = guards.GONE
    try:
        yield reply.chunk(*first)
        async for index, delta in rest:
            yield reply.chunk(index, delta)
        if includes_usage:
            yield reply.usage_chunk(replies.usage(exchange.prompt_tokens, exchange.completion_tokens))
        exchange.end(200)
        yield "data: [DONE]\n\n"
    except ApiError as error:
        status = error.status
        yield replies.event(error.body)
    finally:
        exchange.end(status)
