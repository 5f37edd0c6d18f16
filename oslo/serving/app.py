"""The routes."""

import asyncio
import itertools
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

from oslo.serving import guards, orders, protocol, replies
from oslo.serving.config import DeployConfig
from oslo.serving.errors import ApiError
from oslo.serving.exchange import Exchange
from oslo.serving.metrics import Metrics
from oslo.serving.sampling import Order
from oslo.serving.scheduler import Scheduler
from oslo.serving.served import Served
from oslo.serving.text import TextStream

_EMBEDDED_TOKENS = 4096  # in one call of the model, with padding, unless a row is longer
_MOST_INPUTS = 2048


def api_key_of(config: DeployConfig) -> str | None:
    return config.api_key or os.environ.get("OSLO_API_KEY") or None


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


class Api:
    def __init__(self, config: DeployConfig, served: Served, scheduler: Scheduler) -> None:
        self._config, self._served, self._scheduler = config, served, scheduler
        self._metrics, self._key, self._ids = Metrics(scheduler), api_key_of(config), itertools.count()
        self._card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "oslo"}
        self._card |= {"description": config.description, "max_context": served.context}

    def app(self) -> FastAPI:
        app, prefix = FastAPI(openapi_url=None), self._config.endpoint_prefix
        posts: dict[str, tuple[str, Any, Any]] = {
            "completions": ("completions", protocol.CompletionRequest, self._generate),
            "chat": ("chat/completions", protocol.ChatRequest, self._generate),
            "embedding": ("embeddings", protocol.EmbeddingRequest, self._embed),
        }
        for route, (path, kind, answer) in posts.items():
            app.add_route(f"{prefix}/v1/{path}", partial(self._post, route, kind, answer), ["POST"])
        app.add_route(f"{prefix}/v1/models", self._models)
        app.add_route(f"{prefix}/v1/models/{{name:path}}", self._models)
        for root in {"", prefix}:
            app.add_route(f"{root}/health", self._health)
            app.add_route(f"{root}/metrics", self._figures)
        for kind in (ApiError, HTTPException, Exception):
            app.add_exception_handler(kind, self._refuse)
        return app

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            where = f"The API is at {self._config.endpoint_prefix}/v1."
            error = ApiError(f"{error.detail}: {request.method} {request.url.path}. {where}", status=error.status_code)
        if not isinstance(error, ApiError):
            error = ApiError("The server failed. Its log says why.", status=500)
        return _json(error.body, error.status, error.headers)

    async def _health(self, request: Request) -> Response:
        ready = sum(replica.is_ready and replica.group.is_running for replica in self._scheduler.replicas)
        return _json({"status": "ok" if ready else "restarting", "replicas_ready": ready}, 200 if ready else 503)

    async def _figures(self, request: Request) -> Response:
        guards.check_caller(request, self._key)
        figures = prometheus_client.generate_latest(self._metrics.registry)
        return Response(figures, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        guards.check_caller(request, self._key)
        name = request.path_params.get("name")
        self._served.check_name(protocol.Request(model=name or None))
        return _json(self._card if name else {"object": "list", "data": [self._card]})

    async def _post(
        self, route: str, kind: Any, answer: Callable[..., Awaitable[Response]], request: Request
    ) -> Response:
        exchange = Exchange(request, route, self._scheduler, self._metrics)
        try:
            guards.check_caller(request, self._key)
            if route not in self._served.routes:
                message = f"This server does not serve {route}, only {' and '.join(sorted(self._served.routes))}."
                raise ApiError(message, status=404, code="route_not_served")
            asked = await asyncio.to_thread(kind.parse, await guards.read_body(request, self._config.max_body_bytes))
            self._served.check_name(asked)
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

    async def _generate(self, asked: Any, exchange: Exchange) -> Response:
        served, is_chat = self._served, isinstance(asked, protocol.ChatRequest)
        is_list = (
            not is_chat and isinstance(asked.prompt, list) and not any(isinstance(x, int) for x in asked.prompt[:1])
        )
        self._check_count(asked.n * (len(asked.prompt) if is_list else 1), self._config.max_queue, "n")
        prompts, stops = (
            await asyncio.to_thread(orders.prompts, served, asked),
            [asked.stop] if isinstance(asked.stop, str) else asked.stop,
        )
        texts = []
        for place, choice in itertools.product(range(len(prompts)), range(asked.n)):
            order = Order(next(self._ids), **orders.settings(served, asked, prompts[place], choice))
            before = () if is_chat or served.is_encoder_decoder else order.prompt
            exchange.add(order=order, text=TextStream(served.tokenizer, stops, before))
            given = "" if is_chat or not asked.echo else asked.prompt[place] if is_list else asked.prompt
            texts.append(given if isinstance(given, str) else served.tokenizer.decode(given))
        exchange.prompt_tokens = sum(map(len, prompts))
        exchange.submit()

        reply, results = replies.Reply(served.name, is_chat), exchange.results()
        if asked.stream:
            first = await anext(results)  # until here, a failure can still have its own status
            events = _events(reply, exchange, texts, first, results, asked.stream_options.include_usage)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        reasons = [None] * len(texts)
        async for index, (piece, reason) in results:
            texts[index], reasons[index] = texts[index] + piece, reason
        return _json(reply.whole(texts, reasons, replies.usage(exchange.prompt_tokens, exchange.completion_tokens)))

    async def _embed(self, asked: protocol.EmbeddingRequest, exchange: Exchange) -> Response:
        served = self._served
        if isinstance(asked.input, list) and not any(isinstance(one, int) for one in asked.input[:1]):
            self._check_count(len(asked.input), _MOST_INPUTS, "input")
        rows = await asyncio.to_thread(orders.rows, served, asked.input, "input", served.context)
        batches: list[list[int]] = []
        for place in sorted(range(len(rows)), key=lambda place: len(rows[place])):  # so that little is padding
            if not batches or (len(batches[-1]) + 1) * len(rows[place]) > _EMBEDDED_TOKENS:
                batches.append([])
            batches[-1].append(place)
        self._check_count(len(batches), self._config.max_queue, "input")
        for batch in batches:
            exchange.add(embedding=([rows[place] for place in batch], served.pooling))
        exchange.prompt_tokens = sum(map(len, rows))
        exchange.submit()
        found: dict[int, np.ndarray] = {}
        async for index, vectors in exchange.results():
            found |= zip(batches[index], vectors, strict=True)
        if not np.isfinite(vectors := np.stack([found[place] for place in range(len(rows))])).all():
            raise ApiError("The model failed on this input. Its hidden states are not finite.", status=500)
        return _json(replies.embeddings(served.name, vectors, asked.encoding_format, exchange.prompt_tokens))


async def _events(
    reply: replies.Reply, exchange: Exchange, echoes: list[str], first: Any, rest: AsyncIterator[Any], counts: bool
) -> AsyncIterator[str]:
    status = guards.GONE
    try:
        for index, text in enumerate(echoes):
            if text:
                yield reply.chunk(index, text, None)
        yield reply.chunk(first[0], *first[1])
        async for index, (piece, reason) in rest:
            yield reply.chunk(index, piece, reason)
        if counts:
            yield reply.usage_chunk(replies.usage(exchange.prompt_tokens, exchange.completion_tokens))
        exchange.end(200)
        yield "data: [DONE]\n\n"
    except ApiError as error:
        status = error.status
        yield replies.event(error.body)
    finally:
        exchange.end(status)
