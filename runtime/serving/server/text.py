"""Turns tokens into text as they come, and gives out only text that no later token can change."""

from collections.abc import Sequence
from typing import Any

_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to
_UNFINISHED = 3  # the most bytes, and so tokens, of a character that is not complete; earlier ones are just invalid
_LEADING = 6  # tokens of a prompt, on which the spacing of the next may depend


class Detokenizer:
    """The text ends before the first of `stops`. It continues `prompt`, so it may begin with a space."""

    def __init__(self, tokenizer: Any, stops: Sequence[str], prompt: Sequence[int] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # The first `_known` tokens have been given out, and only show the decoder what the others follow.
        self._tokens = list(prompt[-_LEADING:])
        while self._tokens and _INCOMPLETE in self._decoded(self._tokens):
            del self._tokens[0]
        self._known, self._held = len(self._tokens), ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._tokens.append(token)
        new = self._new_text(self._tokens)
        text = self._held + new.rstrip(_INCOMPLETE)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        text = self._held + self._settled(new)
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def rest(self) -> str:
        """After the last token."""
        return "" if self.has_stopped else self._held + self._new_text(self._tokens)

    def _settled(self, new: str) -> str:
        """The start of `new` that is final. Its tokens then count as given out."""
        if new and not new.endswith(_INCOMPLETE):
            self._tokens = self._tokens[self._known :]
            self._known = len(self._tokens)
            return new
        early, late = self._tokens[:-_UNFINISHED], self._tokens[-_UNFINISHED:]
        is_far_enough = len(early) > self._known and all(self._decoded([token]) for token in late)
        if is_far_enough and (head := self._new_text(early)) + self._decoded(late) == new:
            self._tokens, self._known = late, 0
            return head
        return ""

    def _new_text(self, tokens: Sequence[int]) -> str:
        known, everything = self._decoded(tokens[: self._known]), self._decoded(tokens)
        # Some decoders give up on a whole run of bytes if its end is invalid.
        return everything[len(known) :] if everything.startswith(known) else self._decoded(tokens[self._known :])

    def _decoded(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
