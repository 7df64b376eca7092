"""The engine: one thread that owns the model, and the queue that feeds it."""

import atexit
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from glmchat.engine.advice import advise
from glmchat.engine.generation import Generation, check_ids
from glmchat.engine.grammar import GrammarCompiler
from glmchat.engine.language import Language
from glmchat.engine.messages import ExpertMap, Finished, ModelInfo, Request, Telemetry
from glmchat.engine.prefixes import Prefixes
from glmchat.engine.scheduler import Scheduler
from glmchat.engine.stream import EventStream
from glmchat.errors import ContextFullError, GlmchatError
from glmchat.experts import rates
from glmchat.kernels.base import DECODE_ROWS
from glmchat.options import ModelOptions
from glmchat.progress import Notice, Progress, Reporter, ignore
from glmchat.textfiles import read_text

if TYPE_CHECKING:
    from glmchat.models.decoder import Decoder

Loader = Callable[[ModelOptions, Reporter], "Decoder"]

# After each native call the engine may wait this long for a busy thread to give up the GIL.
_SWITCH_INTERVAL_S = 0.0002


def _load_model(options: ModelOptions, report: Reporter) -> "Decoder":
    from glmchat.models.loading import load_model

    return load_model(options, report)


class Engine:
    """A Responder for a model on this machine, which the constructor loads."""

    def __init__(
        self,
        options: ModelOptions,
        report: Reporter = ignore,
        *,
        slots: int = 1,
        prefixes: Prefixes | None = None,
        load: Loader = _load_model,
    ) -> None:
        """Up to `slots` requests decode in one step. Closing the engine closes `prefixes`."""
        template = read_text(options.chat_template) if options.chat_template else None
        self._slots = slots
        self._prefixes = prefixes or Prefixes(None)
        self._changed = threading.Condition()  # guards the next three
        self._waiting: dict[EventStream, Generation] = {}  # the oldest first
        self._errands: deque[Callable[[], None]] = deque()
        self._is_closing = False
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_INTERVAL_S))

        def report_unless_closing(event: Progress | Notice) -> None:
            self._check_open()
            report(event)

        # Thread pools and GPU contexts belong to the thread that makes them, so that one loads.
        loaded: Future[None] = Future()
        work = (partial(load, options, report_unless_closing), loaded)
        self._thread = threading.Thread(target=self._run, args=work, name="engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            loaded.result()
            self._open_language(template)
            self._ceilings = rates.remembered(self._model.folder)
            if slots > (most := min(self._model.max_contexts, DECODE_ROWS)):
                raise GlmchatError(f"At most {most} requests can run at once. Lower --slots.")
        except BaseException:
            self.close()
            raise

    @property
    def info(self) -> ModelInfo:
        return self._info

    def submit(self, request: Request) -> EventStream:
        if isinstance(self._language, GlmchatError):
            raise GlmchatError(str(self._language))
        generation = Generation(request, self._language, self._compiler, self._model)
        stream: EventStream = EventStream(request.options.draft, lambda: self._withdraw(stream))
        with self._changed:
            self._check_open()
            self._waiting[stream] = generation
            self._changed.notify()
        return stream

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Float32 [len(tokens), vocabulary], from a context of their own."""
        check_ids(tokens, self._model.vocabulary)
        if len(tokens) > self._model.max_seq:
            raise ContextFullError(
                f"{len(tokens)} tokens exceed the context length of {self._model.max_seq}."
            )
        result: Future[np.ndarray] = Future()
        work = partial(self._scheduler.logits, list(map(int, tokens)), self._check_open)
        with self._changed:
            self._check_open()
            self._errands.append(partial(_fulfil, result, work))
            self._changed.notify()
        return result.result()

    def telemetry(self) -> Telemetry | None:
        if self._is_closing:
            return None
        scheduler, experts = self._scheduler, self._model.experts
        vram_bytes, ram_bytes = self._model.memory_bytes()
        return Telemetry(
            tiers=replace(experts.counters),
            sizes=experts.sizes(),
            **asdict(scheduler.totals),
            drafts=scheduler.speculator.counts,
            draft_gain=scheduler.speculator.costs.gain,
            running=len(scheduler.jobs),
            waiting=len(self._waiting),
            vram_bytes=vram_bytes,
            ram_bytes=ram_bytes,
            kv_disk_bytes=self._prefixes.disk_bytes,
            disk_ceiling=self._ceilings.disk,
            link_ceiling=self._ceilings.link,
        )

    def expert_map(self) -> ExpertMap | None:
        experts = self._model.experts
        if self._is_closing:
            return None
        return ExpertMap(experts.placement(), experts.pick_counts.copy())

    def advice(self) -> str | None:
        if self._is_closing:
            return None
        experts = self._model.experts
        return advise(*self._scheduler.decode_usage(), experts.sizes(), experts.disk_reads_with)

    def close(self) -> None:
        """Cancel every request, wait for their KV to be saved, and free the model."""
        atexit.unregister(self.close)
        with self._changed:
            self._is_closing = True
            for stream in list(self._waiting):
                stream.cancel()
            for job in list(self._scheduler.jobs) if hasattr(self, "_scheduler") else ():
                job.stream.cancel()
            self._changed.notify()
        self._thread.join()

    def _open_language(self, template: str | None) -> None:
        """Without a tokenizer a model still gives logits, so that error waits for a request."""
        model = self._model
        sources = ("mtp",) * model.can_draft + ("ngram", "grammar")
        self._info = ModelInfo(model.name, model.device, model.max_seq, "", "never", (), sources)
        self._language: Language | GlmchatError
        try:
            self._language = language = Language(model.folder, template)
            self._compiler = GrammarCompiler(language)
            self._info = replace(
                self._info,
                tokenizer=language.fingerprint,
                thinking=language.thinking,
                efforts=language.efforts,
            )
        except GlmchatError as error:
            if template is not None or (model.folder / "tokenizer.json").exists():
                raise
            self._language = error

    def _check_open(self) -> None:
        if self._is_closing:
            raise GlmchatError("The model has been closed. Load it again.")

    def _withdraw(self, stream: EventStream) -> None:
        with self._changed:
            if generation := self._waiting.pop(stream, None):
                stream.put(Finished("", "", "cancelled", prompt_tokens=generation.prompt_length))

    def _run(self, load: Callable[[], "Decoder"], loaded: Future[None]) -> None:
        def prepare() -> None:
            self._model = load()
            self._scheduler = Scheduler(self._model, self._prefixes, self._slots)

        try:
            _fulfil(loaded, prepare)
            if not loaded.exception():
                while work := self._next_work():
                    work()
                self._scheduler.pool.close()
                self._model.close()
        finally:
            self._prefixes.close()

    def _next_work(self) -> Callable[[], None] | None:
        """Wait for something to do. None means that the engine is closing and all is done."""
        jobs = self._scheduler.jobs
        with self._changed:
            self._changed.wait_for(
                lambda: jobs or self._waiting or self._errands or self._is_closing
            )
            if self._errands and len(jobs) < self._slots:
                return self._errands.popleft()
            while self._waiting and len(jobs) < self._slots:
                stream = next(iter(self._waiting))
                self._scheduler.start(self._waiting.pop(stream), stream)
            return self._scheduler.advance if jobs or not self._is_closing else None


def _fulfil(future: Future, work: Callable[[], object]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:  # a reporter may raise anything to abandon the work
        future.set_exception(error)
