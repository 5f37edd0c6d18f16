"""Each next label's log-probability, from a head that runs in place of a causal language model's own and its loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.call_context import Batch
from oslo.kernels.arguments import wide_dtype
from oslo.kernels.token_scores import head_token_scores, scores_of_logits
from oslo.parallel.context.decoder import current_split
from oslo.runtime.losses.lm_loss import LABELS, can_skip_logits, forward_to_head
from oslo.runtime.losses.tasks import IGNORED, CausalLm
from oslo.runtime.state import ParallelModel
from oslo.transfer import upload


@dataclass
class TokenScoresOutput(ModelOutput):
    """The fields of `TokenScores`, and whether each label counts: (rows, length - 1), or with `shift_labels`
    (rows, length). `aux_loss` is the experts' load-balancing loss, if the call asked for router logits.
    """

    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    label_mask: Tensor | None = None
    aux_loss: Tensor | None = None


@dataclass(frozen=True)
class ScoringHead:
    """A value for `call_context.current.head`.

    Attributes:
        model: the one that will be called.
        temperature: divides the logits.
        wanted, expects_equal_weights: as in `head_token_scores`.
    """

    model: ParallelModel
    temperature: float = 1.0
    wanted: tuple[str, ...] = ()
    expects_equal_weights: bool = False

    def __call__(self, forward: Callable[..., ModelOutput], batch: Batch) -> TokenScoresOutput:
        targets = CausalLm().targets(batch)
        ignore_index = batch.get("ignore_index", IGNORED)
        inputs = {name: value for name, value in batch.items() if name not in LABELS}
        split = None  # of the scores
        if can_skip_logits(self.model):
            split = current_split()
            output, head = forward_to_head(self.model, forward, inputs, self.temperature)
            scores = head_token_scores(
                **head,
                targets=targets if split is None else split.parts.cut(targets),
                wanted=self.wanted,
                ignore_index=ignore_index,
                expects_equal_weights=self.expects_equal_weights,
                use_native=self.model._fuses_head,
            )
        else:
            output = forward(**inputs)
            targets = upload(targets, output["logits"].device)
            logits = output["logits"].to(wide_dtype(output["logits"]))
            scores = scores_of_logits(logits / self.temperature, targets, self.wanted, ignore_index)

        fields = {name: values for name, values in scores._asdict().items() if values is not None}
        if split is not None:
            fields = {name: split.parts.gather(values) for name, values in fields.items()}
        fields["label_mask"] = upload(targets != ignore_index, scores.log_probs.device)
        if batch.get("shift_labels") is None:  # the last position has no next label
            fields = {name: values[:, :-1] for name, values in fields.items()}
        aux_loss = output.get("aux_loss")
        return TokenScoresOutput(**fields, aux_loss=aux_loss if isinstance(aux_loss, Tensor) else None)


def score_tokens(forward: Callable[..., TokenScoresOutput], head: ScoringHead, batch: Batch) -> TokenScoresOutput:
    """Calls a model with `head` in place of its own.

    Args:
        forward: `head.model`, its `forward`, or a wrapper that calls it.
        batch: the model's inputs, with `labels` or `shift_labels`.
    """
    _check(head, batch)
    placement = head.model._placement
    has_stages = placement is not None and placement.stage is not None
    has_graph = torch.is_grad_enabled() and (call_context.current.returns_whole_batch or not has_stages)
    with call_context.using(head=head), torch.set_grad_enabled(has_graph):
        return forward(**{**batch, "use_cache": False, "return_dict": True})


def _check(head: ScoringHead, batch: Batch) -> None:
    """Runs on every rank, since the stages without the head would otherwise wait for the one that fails."""
    model = head.model
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise TypeError(f"{type(model).__name__} is not a causal language model. Load it with AutoModelForCausalLM.")
    if not 0 < head.temperature < torch.inf:
        raise ValueError(f"temperature must be a positive number, not {head.temperature!r}.")
    if batch.get("logits_to_keep"):
        raise ValueError("Scoring tokens builds no logits. Leave logits_to_keep out, and set unwanted labels to -100.")
    name = "labels" if batch.get("shift_labels") is None else "shift_labels"
    labels = batch.get(name)
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        raise TypeError(f"{name} must be a tensor of token ids, with -100 where a token is not to be scored.")
    tokens = batch.get("inputs_embeds") if batch.get("input_ids") is None else batch["input_ids"]
    if tokens is not None and labels.shape != tokens.shape[:2]:
        raise ValueError(f"{name} has the shape {tuple(labels.shape)}, but the inputs have {tuple(tokens.shape[:2])}.")
