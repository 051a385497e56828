"""Chooses each token and tests for the end, as transformers does, but on tensors that stay in place."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from codegen.runtime.sharding.axis import Axis

# A CUDA graph can hold these: they only launch kernels, and each says below what it needs of the tokens so far.
_NEED_NOTHING = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.LogitNormalization,
)
_NEED_A_LENGTH = {
    transformers.MinLengthLogitsProcessor: lambda it: it.min_length,
    transformers.MinNewTokensLengthLogitsProcessor: lambda it: it.prompt_length_to_skip + it.min_new_tokens,
}
_NEEDS_THEIR_SET = transformers.RepetitionPenaltyLogitsProcessor
_PROCESSORS = (*_NEED_NOTHING, *_NEED_A_LENGTH, _NEEDS_THEIR_SET)
_CRITERIA = (transformers.EosTokenCriteria, transformers.MaxLengthCriteria)
_MOST_END_TOKENS = 9  # with more, `torch.isin` sorts them, and the host waits


class Sampler:
    """`length` counts the tokens that the host has seen. With `is_replayable`, a choice does not depend on it until it
    reaches one of `thresholds`."""

    def __init__(self, prompt: Tensor, processors: Any, criteria: Any, config: Any, axes: Sequence[Axis]) -> None:
        self._processors, self._criteria, self._config, self._axes = processors, criteria, config, axes
        self.length, self.limit = prompt.shape[1], max(criteria.max_length, prompt.shape[1] + 1)
        only_launch = all(type(each) in _PROCESSORS for each in processors) and all(
            type(each) in _CRITERIA and (type(each) is _CRITERIA[0] or each.max_length >= self.limit)
            for each in criteria
        )
        ends = (each.eos_token_id.numel() for each in (*processors, *criteria) if hasattr(each, "eos_token_id"))
        self.is_replayable = only_launch and max(ends, default=0) <= _MOST_END_TOKENS
        self.thresholds = [_NEED_A_LENGTH[type(each)](each) for each in processors if type(each) in _NEED_A_LENGTH]
        self._ends = [each for each in criteria if hasattr(each, "eos_token_id")]
        self._pad = config._pad_token_tensor.to(prompt.device) if self._ends else None
        self.ids, self._cursor = prompt.long(), torch.full((1,), self.length, device=prompt.device)
        self.token = self.ids.new_zeros(len(prompt), 1)
        self.unfinished = self.token.new_ones(len(prompt))
        self.has_failed = self.token.new_zeros(1)
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None

    def make_room(self, tokens: int) -> None:
        """The places ahead hold the last token, which leaves the set of tokens as it is."""
        self.ids = torch.cat([self.ids[:, : self.length], self.token.expand(-1, tokens)], 1)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scores, and a row from each rank: its tokens, which sequences go on, and whether it failed."""
        scores = self._scores(logits)
        chosen = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._config.do_sample else scores.argmax(-1)
        if self._pad is not None:
            chosen = chosen.where(self.unfinished.bool(), self._pad)
        self.token.copy_(chosen[:, None])
        self.ids.index_copy_(1, self._cursor, self.token)
        self._cursor += 1
        if self.is_replayable:
            for criterion in self._ends:
                self.unfinished &= ~criterion(self.token, None)
        else:
            so_far = None if self.scores is None else (*self.scores, scores)
            self.unfinished &= ~self._criteria(self.ids[:, : self.length + 1].contiguous(), so_far)
        rows = torch.cat([chosen, self.unfinished, self.has_failed])
        for axis in self._axes:
            rows = axis.from_each_rank(rows)
        return scores, rows.view(-1, 2 * len(chosen) + 1)

    def _scores(self, scores: Tensor) -> Tensor:
        so_far = self.ids[:, : self.length]
        if not self.is_replayable or self.ids.shape[1] == self.length + 1:
            return self._processors(so_far.contiguous(), scores)
        for processor in self._processors:
            scores = processor(self.ids if type(processor) is _NEEDS_THEIR_SET else so_far, scores)
        return scores
