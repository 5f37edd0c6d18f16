"""Continuous batching, on the workers: each step reads some of the new prompts and adds a token to every answer.

Every rank gets the same orders and the same logits, so all choose alike without a word between them.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from oslo import call_context
from oslo.serving.cache import gathered, new_cache
from oslo.serving.sampling import Order, Sampler

PROMPT_TOKENS = 256  # read in one step, so that a long prompt does not hold up the answers under way
_TRIED = Order(0, [3, 4, 5], 2)  # when the model has loaded, against its own `generate`
Event = tuple[int, int | str, str | None]  # an order's id; its token, or an error; why it has ended


class _Row:
    def __init__(self, order: Order, model: Any) -> None:
        self.order, self.sampler, self.answer = order, Sampler(order, model.device), list[int]()
        is_decoder = model.config.is_encoder_decoder
        self.tokens = [model.generation_config.decoder_start_token_id] if is_decoder else list(order.prompt)
        self.read = 0  # of those, how many are in the cache
        self.carried: dict[str, Any] = {}  # its own cache, while it is not in the shared one


class Batcher:
    def __init__(self, model: Any) -> None:
        self._model, self._names = model, inspect.signature(model.forward).parameters
        self._options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self._names else {}
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            self._options["output_router_logits"] = False  # their loss fails on a mask that covers cached tokens
        self._rows: dict[int, _Row] = {}
        self._shared: list[_Row] = []  # the rows of the shared cache, which may have ended
        self._cache = new_cache()
        tokens, expected = self._reference()
        if not self._gives(expected, lambda: self._tried_alone(tokens)):
            raise ValueError(f"{type(model).__name__} generates in a way of its own. Use deployment=True for it.")
        self.can_share = (
            self._has_plain_cache()
            and self._gives(expected, lambda: self._tried_padded(tokens))
            and self._masks_window()
        )
        if not self.can_share:
            warnings.warn(f"{type(model).__name__} cannot share a batch, so its answers take turns.", stacklevel=1)

    @torch.inference_mode()
    def step(self, orders: Iterable[Order], cancelled: Iterable[int]) -> list[Event]:
        for key in cancelled:
            self._rows.pop(key, None)
        self._rows |= {order.id: _Row(order, self._model) for order in orders}
        try:
            rows, logits = self._advance() if self.can_share else self._advance_in_turn()
            return self._choose(rows, torch.cat(logits).float()) if rows else []
        except BaseException:
            self._rows.clear()
            raise
        finally:
            if not self._rows:
                self._shared, self._cache = [], new_cache()

    def _advance(self) -> tuple[list[_Row], list[Tensor]]:
        rows = [row for row in self._rows.values() if row.answer]
        logits, budget = [self._decode(rows)] if rows else [], PROMPT_TOKENS
        rows = list(self._shared) if rows else []
        new = sorted((row for row in self._rows.values() if not row.answer), key=lambda row: len(row.tokens) - row.read)
        for row in new:
            # The oldest has a budget of its own, or short prompts could keep it waiting for ever.
            is_oldest = row.order.id == min(one.order.id for one in new)
            if count := min(len(row.tokens) - row.read, PROMPT_TOKENS if is_oldest else budget):
                budget -= 0 if is_oldest else count
                last = self._read(row, count)
                if row.read == len(row.tokens):
                    rows, logits = [*rows, row], [*logits, last]
        return rows, logits

    def _advance_in_turn(self) -> tuple[list[_Row], list[Tensor]]:
        rows = list(self._rows.values())
        return rows, [self._alone(row) for row in rows]

    def _read(self, row: _Row, count: int) -> Tensor:
        cache = row.carried.setdefault("cache", new_cache())
        ids, row.read = row.tokens[row.read : row.read + count], row.read + count
        return self._call(self._tensor([ids]), [row.read], cache=cache).logits[:, -1]

    def _decode(self, rows: Sequence[_Row]) -> Tensor:
        """For them all, in the order that `_shared` then has."""
        staying = [place for place, row in enumerate(self._shared) if row in rows]
        joining = [row for row in rows if row.carried]
        if joining or len(staying) < len(self._shared):
            sources = [(self._cache, staying)] * bool(staying) + [(row.carried.pop("cache"), [0]) for row in joining]
            self._shared = [*(self._shared[place] for place in staying), *joining]
            self._cache = gathered(sources, max(row.read for row in rows))
        for row in rows:
            row.read += 1
        ids, lengths = self._tensor([row.tokens[-1:] for row in self._shared]), [row.read for row in self._shared]
        return self._call(ids, lengths, cache=self._cache).logits[:, -1]

    def _alone(self, row: _Row) -> Tensor:
        """With whatever cache the model makes. If it returns none, it reads the whole row again."""
        ids = self._tensor([row.tokens[row.read :]])
        if self._model.config.is_encoder_decoder:
            output = self._run(input_ids=self._tensor([row.order.prompt]), decoder_input_ids=ids, **row.carried)
            row.carried["encoder_outputs"] = (output.encoder_last_hidden_state,)
        else:
            output = self._call(ids, [len(row.tokens)], **row.carried)
        if caches := {name: value for name, value in output.items() if isinstance(value, Cache)}:
            row.carried, row.read = row.carried | caches, len(row.tokens)
        return output.logits[:, -1]

    def _call(self, ids: Tensor, lengths: list[int], **more: Any) -> Any:
        """ids: (rows, new tokens). `lengths` include those."""
        ends, longest = self._tensor(lengths)[:, None], max(lengths)
        if min(lengths) < longest:
            more["attention_mask"] = (torch.arange(longest, device=ids.device) >= longest - ends).long()
        if "position_ids" in self._names:
            more["position_ids"] = ends + torch.arange(-ids.shape[1], 0, device=ids.device)
        return self._run(input_ids=ids, **more, **self._options)

    def _run(self, **arguments: Any) -> Any:
        # The server has checked the tokens, so the ranks need not compare them.
        with call_context.using(generating_model=self._model):
            return self._model(**arguments, use_cache=True, return_dict=True)

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self._model.device)

    def _choose(self, rows: Sequence[_Row], logits: Tensor) -> list[Event]:
        tops, tokens = logits.max(-1)
        are_finite, events = tops.isfinite().tolist(), list[Event]()
        for place, row in enumerate(rows):
            if are_finite[place] and not row.sampler.is_plain:
                tokens[place] = row.sampler.choose(logits[place], row.tokens, row.answer)
        for row, token, is_finite in zip(rows, tokens.tolist(), are_finite, strict=True):
            row.tokens.append(token)
            row.answer.append(token)
            is_long = len(row.answer) >= row.order.max_tokens
            reason = "stop" if token in row.order.end_tokens else "length" if is_long else None
            events.append(
                (row.order.id, token, reason) if is_finite else (row.order.id, "Its logits are not finite.", "error")
            )
            if events[-1][2]:
                del self._rows[row.order.id]
        return events

    def _has_plain_cache(self) -> bool:
        """And takes positions by row, if it has any."""
        config = self._model.config.get_text_config()
        if self._model.config.is_encoder_decoder or "cache" not in self._names:
            return False
        if "position_ids" not in self._names and hasattr(config, "max_position_embeddings"):
            return False
        kinds = {type(layer) for layer in DynamicCache(config=config).layers}
        return kinds <= {DynamicLayer, DynamicSlidingWindowLayer} and not getattr(config, "num_kv_shared_layers", 0)

    def _masks_window(self) -> bool:
        """The shared cache keeps every token, and some models rely on theirs to drop those beyond a sliding window.

        One that has layers of both kinds cannot: their caches differ in length, so each kind has its own mask.
        """
        config = self._model.config.get_text_config()
        windows = [getattr(layer, "sliding_window", math.inf) for layer in DynamicCache(config=config).layers]
        if (window := max(windows, default=math.inf)) >= getattr(config, "max_position_embeddings", math.inf):
            return True
        return self._gives(self._tried_after(0, int(window)), lambda: self._tried_after(1e4, int(window)))

    def _reference(self) -> tuple[list[int], Tensor]:
        """The decoder's tokens after one step of the model's own `generate`, and its logits for the next."""
        prompt = self._tensor([_TRIED.prompt])
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
        made = self._model.generate(
            prompt, attention_mask=torch.ones_like(prompt), **options, output_logits=True, return_dict_in_generate=True
        )
        return made.sequences[0, :-1].tolist(), made.logits[1]

    def _tried_alone(self, tokens: list[int]) -> Tensor:
        self._alone(row := _Row(_TRIED, self._model))
        row.tokens = tokens
        return self._alone(row)

    def _tried_padded(self, tokens: list[int]) -> Tensor:
        rows = [_Row(Order(0, prompt, 1), self._model) for prompt in (tokens, list(range(3, 14)))]
        for row in rows:
            self._read(row, len(row.tokens) - 1)
        return self._decode(rows)[:1]

    @torch.inference_mode()
    def _tried_after(self, value: float, distance: int) -> Tensor:
        """The logits of a token that has cached values of this size that far behind it, and mostly zeros between."""
        self._read(row := _Row(_TRIED, self._model), 1)
        cache: Any = gathered([(row.carried["cache"], [0])], distance)
        for layer in cache.layers:
            layer.values[:, :, 0] = value
        return self._call(self._tensor([row.tokens[1:2]]), [distance + 1], cache=cache).logits[:, -1].float()

    @torch.inference_mode()
    def _gives(self, expected: Tensor, trial: Callable[[], Tensor]) -> bool:
        try:
            found = trial().float()
        except (RuntimeError, TypeError, AttributeError, LookupError, ValueError, AssertionError):
            return False
        finally:
            self._shared, self._cache = [], new_cache()
        tolerance = 1e-4 if self._model.dtype == torch.float32 else 0.2
        return bool((found - expected).norm() <= tolerance * expected.norm())
