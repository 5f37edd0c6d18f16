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
from oslo.serving.exchange import AnswerPiece, HttpExchange, Metrics
from oslo.serving.lanes import Lanes
from oslo.serving.responses_protocol import ResponsesRequest, with_own_names
from oslo.serving.served import Served

_MOST_INPUTS = 2048
# A request beyond either of these is large, and waits for other large ones.
_ORDINARY_BYTES = 2**18
_ORDINARY_MESSAGES = 256
_SERVICE_OF = {"responses": "chat"}  # any other route is a service of its own

# Takes its route's kind of request, and whether that is large.
Handler = Callable[[Any, HttpExchange, bool], Awaitable[Response]]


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
        self._lanes = Lanes(config.max_queue)
        self._created = int(time.time())

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        prefix = self._config.endpoint_prefix
        posts: dict[str, tuple[str, type[protocol.ModelRequest], Handler]] = {
            "completions": ("completions", protocol.CompletionRequest, self._complete),
            "chat": ("chat/completions", protocol.ChatRequest, self._chat),
            "responses": ("responses", ResponsesRequest, self._respond),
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

    def _check_caller(self, request: Request) -> None:
        guards.check_caller(request, self._key, guards.is_loopback(self._config.host))

    async def _health(self, request: Request) -> Response:
        ready = sum(replica.is_ready and replica.group.is_running for replica in self._dispatcher.replicas)
        return _json({"status": "ok" if ready else "restarting", "replicas_ready": ready}, 200 if ready else 503)

    async def _figures(self, request: Request) -> Response:
        self._check_caller(request)
        figures = prometheus_client.generate_latest(self._metrics.registry)
        return Response(figures, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        self._check_caller(request)
        name = request.path_params.get("name")
        if name:
            return _json(self._card(self._served.variant(protocol.ModelRequest(model=name)).name))
        return _json({"object": "list", "data": [self._card(name) for name in self._served.names]})

    def _card(self, name: str) -> replies.JsonBody:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "oslo"}
        return card | {"description": self._config.description, "max_context": self._served.context}

    async def _post(self, route: str, kind: type[protocol.ModelRequest], answer: Handler, request: Request) -> Response:
        exchange = HttpExchange(request, route, self._dispatcher, self._metrics)
        try:
            self._check_caller(request)
            if _SERVICE_OF.get(route, route) not in self._served.routes:
                message = f"This server does not serve {route}, only {' and '.join(sorted(self._served.routes))}."
                raise ApiError(message, status=404, code="route_not_served")
            body = await guards.read_body(request, self._config.max_body_bytes)
            is_large = len(body) > _ORDINARY_BYTES
            asked = await self._lanes.prepare(is_large, kind.parse, body)
            self._served.variant(asked)  # an unknown model is the first fault to report
            response = await answer(asked, exchange, is_large)
        except BaseException as error:
            exchange.end(error.status if isinstance(error, ApiError) else 500)
            raise
        if not isinstance(response, StreamingResponse):
            exchange.end(200)
        return response

    def _check_count(self, count: int, limit: int, param: str) -> None:
        if count > limit:
            raise ApiError(f"The request comes to {count} pieces of work, and the limit is {limit}.", param)

    async def _complete(self, asked: protocol.CompletionRequest, exchange: HttpExchange, is_large: bool) -> Response:
        self._check_count(asked.n * len(inputs.as_list(asked.prompt)), self._config.max_queue, "n")
        generation = await self._lanes.prepare(is_large, inputs.completion, self._served, asked)
        return await _generate(asked, generation, exchange)

    async def _chat(self, asked: protocol.ChatRequest, exchange: HttpExchange, is_large: bool) -> Response:
        self._check_count(asked.n, self._config.max_queue, "n")
        is_large = is_large or len(asked.messages) > _ORDINARY_MESSAGES
        generation = await self._lanes.prepare(is_large, inputs.chat, self._served, asked)
        await self._try_grammar(generation, is_of_tools=bool(asked.forced_functions))
        return await _generate(asked, generation, exchange)

    async def _respond(self, asked: ResponsesRequest, exchange: HttpExchange, is_large: bool) -> Response:
        is_large = is_large or len(asked.input) > _ORDINARY_MESSAGES
        with with_own_names():
            generation = await self._lanes.prepare(is_large, inputs.response, self._served, asked)
            await self._try_grammar(generation, is_of_tools=asked.tool_choice not in ("none", "auto"))
        return await _generate(asked, generation, exchange)

    async def _try_grammar(self, generation: inputs.Generation, is_of_tools: bool) -> None:
        first, _ = generation.choices[0]
        if first.grammar is not None:
            await self._lanes.try_grammar(first.grammar, "tools" if is_of_tools else "response_format", first.cache_key)

    async def _embed(self, asked: protocol.EmbeddingRequest, exchange: HttpExchange, is_large: bool) -> Response:
        self._check_count(len(inputs.as_list(asked.input)), _MOST_INPUTS, "input")
        calls = await self._lanes.prepare(is_large, inputs.embeddings, self._served, asked)
        self._check_count(len(calls), self._config.max_queue, "input")
        vectors = await exchange.embed(calls)
        if not np.isfinite(vectors).all():
            raise ApiError("The model failed on this input. Its hidden states are not finite.", status=500)
        name = self._served.variant(asked).name
        return _json(replies.embeddings(name, vectors, asked.encoding_format, exchange.usage.prompt))


async def _generate(asked: protocol.SamplingRequest, generation: inputs.Generation, exchange: HttpExchange) -> Response:
    reply = generation.reply
    pieces = exchange.generate(generation)
    if asked.stream:
        first = await anext(pieces)  # until here, a failure can still have its own status
        events = _events(reply, exchange, first, pieces)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")
    async for index, deltas in pieces:
        for delta in deltas:
            reply.collect(index, delta)
    return await asyncio.to_thread(lambda: _json(reply.whole(exchange.usage)))  # logprobs may be many


async def _events(
    reply: replies.Reply, exchange: HttpExchange, first: AnswerPiece, rest: AsyncIterator[AnswerPiece]
) -> AsyncIterator[str]:
    def chunks(index: int, deltas: list[Delta]) -> str:
        return "".join(reply.chunk(index, delta) for delta in deltas)

    status = guards.GONE
    try:
        yield chunks(*first)
        async for piece in rest:
            yield chunks(*piece)
        exchange.end(200)
        yield reply.ending(exchange.usage)
    except ApiError as error:
        status = error.status
        yield reply.failure(error)
    finally:
        exchange.end(status)
