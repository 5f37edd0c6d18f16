"""Log-probabilities of the model's own distribution, from whole logits or a tensor rank's part."""

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.distributed.vocabulary import VocabularySplit
from oslo.inference.request import Logprob

_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


def logprobs_of(logits: Tensor, tokens: list[int], alternatives: int, split: VocabularySplit) -> list[Logprob]:
    """logits: (positions, this rank's tokens), with one of `tokens` for each. NaN where the logits are not finite."""
    scores, own = logits.float(), split.own
    count = min(alternatives, split.size)
    columns = torch.tensor(tokens, device="cpu").to(logits.device, non_blocking=True)[:, None] - own.start
    is_here = (columns >= 0) & (columns < len(own))
    chosen = scores.gather(1, columns * is_here).where(is_here, -torch.inf)
    top_scores, top_columns = scores.topk(min(count, len(own)))
    missing = (0, count - top_scores.shape[1])
    top = F.pad(top_scores, missing, value=-torch.inf), F.pad(top_columns + own.start, missing)

    report = torch.cat([part.double() for part in (scores.logsumexp(1, keepdim=True), chosen, *top)], 1)
    reports = split.gather(report).cpu().transpose(0, 1)  # (positions, ranks, fields)
    totals, chosen, top_scores, top_tokens = (part.flatten(1) for part in reports.split([1, 1, count, count], 2))
    total = totals.logsumexp(1, keepdim=True)
    total = total.where(total.isfinite(), torch.nan)
    top_scores, order = top_scores.sort(descending=True, stable=True)
    values = (chosen.amax(1) - total[:, 0]).clamp(min=_LOWEST_LOGPROB).tolist()
    top_values = (top_scores[:, :count] - total).clamp(min=_LOWEST_LOGPROB).tolist()
    likeliest = top_tokens.gather(1, order[:, :count]).long().tolist()
    tops = [list(zip(*pair, strict=True)) for pair in zip(likeliest, top_values, strict=True)]
    return [Logprob(*entry) for entry in zip(tokens, values, tops, strict=True)]
