"""The state of one reply. It is given logits and chooses tokens; it never runs the model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from glmchat.engine.decoding.grammar import GrammarCompiler
from glmchat.engine.decoding.matcher import Grammar, GrammarError
from glmchat.engine.decoding.sampling import Penalties, Sampler, log_probabilities, top_tokens
from glmchat.engine.messages import Delta, FinishReason, Request, TokenOdds, ToolCall
from glmchat.engine.text.chat_format import ChatFormat
from glmchat.engine.text.deltas import merge_deltas
from glmchat.engine.text.prompts import (
    encode_prompt,
    explain_thinking,
    unfinished_reply,
    usable_history,
)
from glmchat.engine.text.reply_parser import ReplyParser
from glmchat.engine.text.tools import call_format
from glmchat.errors import GlmchatError
from glmchat.models.base import LanguageModel
from glmchat.progress import Notice


class Generation:
    """Rejected drafts never reach the grammar, the penalties or the parser, so none rolls back."""

    def __init__(
        self,
        request: Request,
        chat_format: ChatFormat,
        compiler: GrammarCompiler,
        model: LanguageModel,
    ) -> None:
        """Does all checking of the request, and raises GlmchatError for a bad one."""
        self.request, self._chat_format = request, chat_format
        calls = call_format(request, chat_format)
        self.tokens = encode_prompt(request, chat_format, model.max_seq)
        self.prompt_length = len(self.tokens)
        history = usable_history(request, chat_format)
        self.known_length = len(history.token_ids) if history else 0  # should have saved KV
        self.notices = explain_thinking(request, chat_format)
        if request.history and not history:
            self.notices.append("This conversation is read afresh. Its saved tokens are damaged.")
        if "mtp" in request.options.draft and not model.can_draft:
            self.notices.append("This model has no MTP layer to draft with.")
        check_ids(self.tokens, model.vocab_size)
        max_tokens = request.options.max_tokens
        self._end = self.prompt_length + max_tokens if max_tokens else model.max_seq
        self._size = min(chat_format.tokenizer.size, model.vocab_size)  # the rest is padding
        self._sampler = Sampler.from_options(request.options, chat_format.sampling)
        self._penalties = Penalties(request, chat_format.tokenizer.control_ids, self._size)
        can_call = request.tool_choice != "none"
        self._banned = [] if can_call or calls is None else [calls.open]
        self.text = ReplyParser(request, chat_format, self.tokens, calls)
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        self._odds: list[TokenOdds] = []
        self._sent = self.prompt_length
        constraint = compiler.compile(
            request, calls, lambda notice: self.notices.append(notice.text)
        )
        self._grammar = constraint.grammar if constraint else None
        self._awaits_call = bool(constraint and constraint.is_for_calls_only)
        if (reply := unfinished_reply(request, chat_format)) and (grammar := self.grammar):
            self._follow_answer(grammar, reply.get("content") or "")

    @property
    def grammar(self) -> Grammar | None:
        """The grammar for the next token. There is none during reasoning."""
        return None if self.text.is_reasoning or self._awaits_call else self._grammar

    @property
    def room(self) -> int:
        return self._end - len(self.tokens)

    @property
    def restorable(self) -> list[int]:
        """The prompt, and those tokens of an interrupted reply that cannot be its last."""
        request = self.request
        earlier = [] if request.logprobs is not None else request.interrupted_reply[:-1]
        known = takewhile(lambda token: token < self._size, earlier)
        return [*self.tokens, *known][: self._end - 1]

    def resume(self, cached: int) -> bool:
        """Add the tokens of `restorable` that have KV, and the next. Say if there were any."""
        tokens = self.restorable[self.prompt_length : cached + 1]
        for token in tokens:
            self._add(token)
        return bool(tokens)

    def advance(self, logits: np.ndarray, draft: Sequence[int] = ()) -> list[int]:
        """Add a token for each row of `logits`, up to the first that is not the drafted one.

        Row i + 1 is valid only if token i was as drafted. Each token is chosen just as it would be
        without a draft, so drafting cannot change the reply. Overwrites `logits`.
        """
        start, wants_odds = len(self.tokens), self.request.logprobs is not None
        for row, guess in zip(logits[:, : self._size], [*draft, None], strict=True):
            try:
                token = self._choose(row.copy() if wants_odds else row)
            except GrammarError as error:
                cause = f"The reply was cut short, as its grammar cannot go on: {error}."
                self.text.events.append(Notice(cause))
                self.end("length")
                break
            if self.request.logprobs is not None and token not in self._chat_format.stop_ids:
                self._odds.append(self._describe(row, token, self.request.logprobs))
            self._add(token)
            if self.finish_reason or token != guess:
                break
        return self.tokens[start:]

    def end(self, reason: FinishReason) -> FinishReason:
        self.text.end(reason)
        if self._grammar:
            self._grammar.close()
        has_calls = reason == "stop" and self.text.tool_calls
        self.finish_reason = "tool_calls" if has_calls else reason
        return self.finish_reason

    def take_events(self) -> list[Delta | ToolCall | Notice]:
        """What is new since the last call."""
        first = Delta(token_ids=tuple(self.tokens[self._sent :]), odds=tuple(self._odds))
        events = merge_deltas([first, *self.text.events] if first.token_ids else self.text.events)
        self._sent, self._odds, self.text.events = len(self.tokens), [], []
        if events and isinstance(events[-1], Delta):
            events[-1] = replace(events[-1], held=self.text.held)
        return events

    def _choose(self, logits: np.ndarray) -> int:
        chat_format, budget = self._chat_format, self.request.options.think_budget
        is_overdue = budget is not None and self.reasoning_tokens >= budget
        if self.text.is_reasoning and is_overdue and chat_format.think_close is not None:
            return chat_format.think_close
        self._penalties.apply(logits, self.tokens, self.prompt_length)
        if self._banned:
            logits[self._banned] = -np.inf
        if grammar := self.grammar:
            grammar.restrict(logits)
        elif self._grammar and self.text.is_reasoning:  # the grammar begins only after </think>
            logits[list(chat_format.stop_ids)] = -np.inf
        elif self._grammar:
            return self._choose_before_call(self._grammar, logits)
        return self._sampler.sample(logits, len(self.tokens))

    def _choose_before_call(self, grammar: Grammar, logits: np.ndarray) -> int:
        """The grammar takes over after an opening marker, unless the model only quotes that."""
        token = self.text.up_to_marker(self._sampler.sample(logits.copy(), len(self.tokens)))
        if not self.text.begins_call(token):
            return token
        grammar.restrict(logits)
        is_allowed = np.isfinite(logits[token])
        return token if is_allowed else self._sampler.sample(logits, len(self.tokens))

    def _follow_answer(self, grammar: Grammar, answer: str) -> None:
        tokenizer = self._chat_format.tokenizer
        grammar.advance(tokenizer.encode_ordinary(answer))
        grammar.advance(tokenizer.encode_bytes(self.text.pending_bytes))
        try:
            grammar.check()
        except GrammarError as error:
            grammar.close()
            raise GlmchatError(f"The reply cannot go on under its grammar: {error}") from None

    def _add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._chat_format.stop_ids:
            self.end("stop")
            return
        self._awaits_call = self._awaits_call and not self.text.begins_call(token)
        if grammar := self.grammar:
            grammar.advance([token])
        was_reasoning = self.text.is_reasoning
        self.text.feed(token)
        self.reasoning_tokens += was_reasoning and self.text.is_reasoning
        options = self.request.options
        if self.text.is_complete:
            self.end("stop")
        elif 0 < options.degen_window <= self.text.letterless_tokens:
            self.end("degenerate")
        elif self.room == 0:
            self.end("length" if options.max_tokens else "context_full")

    def _describe(self, logits: np.ndarray, token: int, alternatives: int) -> TokenOdds:
        piece, scores = self._chat_format.tokenizer.piece, log_probabilities(logits)
        others = tuple(
            (piece(other), float(scores[other])) for other in top_tokens(scores, alternatives)
        )
        return TokenOdds(piece(token), float(scores[token]), others)


def check_ids(tokens: Sequence[int], vocabulary: int) -> None:
    if not len(tokens):
        raise GlmchatError("The prompt is empty. Give at least one token.")
    for token in tokens:
        if not (isinstance(token, int | np.integer) and 0 <= token < vocabulary):
            raise GlmchatError(f"{token!r} is no token id: they run from 0 to {vocabulary - 1}.")
