"""Keeps the devices busy: launches each step before it reads the one before."""

from collections.abc import Iterator

from dsv4jax.engine.cache_mover import CacheMover
from dsv4jax.engine.contract import PendingStep, Runner, StepOutput
from dsv4jax.engine.frontend.mask_queue import MaskQueue
from dsv4jax.engine.frontend.output import OutputProcessor
from dsv4jax.engine.request import Result, TopLogprobs
from dsv4jax.engine.scheduler import Scheduler
from dsv4jax.engine.scheduler.batch import Step
from dsv4jax.engine.scheduler.state import RequestState

type Update = tuple[OutputProcessor, Result]

_FREED_PER_STEP = 4096


class Stepper:
    """Joins the scheduler, the runner and the requests' output processors. One thread uses it."""

    def __init__(self, runner: Runner, scheduler: Scheduler):
        self._runner = runner
        self._scheduler = scheduler
        self._masks = MaskQueue()
        self._mover = None if runner.cache_io is None else CacheMover(runner.cache_io)
        self._open: dict[RequestState, OutputProcessor] = {}
        self._unread: tuple[Step, PendingStep] | None = None
        # Prompt alternatives of aborted requests. Freeing those of a long prompt at once would stall every stream.
        self._garbage: list[TopLogprobs] = []

    @property
    def idle(self) -> bool:
        """Whether `step` has nothing left to do."""
        return not (self._open or self._unread or self._garbage or (self._mover and self._mover.busy))

    @property
    def in_flight(self) -> bool:
        """Whether a step has been launched and not read."""
        return self._unread is not None

    def add(self, processor: OutputProcessor) -> None:
        """Queues a request that `Intake` has prepared."""
        self._open[processor.request] = processor
        if processor.grammar is not None:
            self._masks.add(processor.request, processor.grammar)
        self._scheduler.add(processor.request)

    def abort(self, processor: OutputProcessor) -> list[Update]:
        """Ends a request, and returns its last result unless it has had that already."""
        if processor.finished:
            return []
        self._remove(processor.request)
        self._garbage += processor.take_unfinished_alternatives()
        return [(processor, processor.end("abort"))]

    def step(self, launch: bool = True) -> Iterator[Update]:
        """Launches a step, and yields the results of the one before. It runs as it is iterated, to the very end.

        Args:
            launch: If false, it only reads the step before.
        """
        del self._garbage[-_FREED_PER_STEP:]
        previous = self._unread
        self._unread = None
        # A grammar's mask depends on the last token, so under overlap such a request joins only every other step.
        # That costs the others nothing; but when they are few, it is cheaper for the devices to wait for the host.
        if launch and (previous is None or not self._scheduler.mostly_constrained()):
            yield from self._collect_masks()
            step = self._scheduler.plan() if self._mover is None else self._plan_with_moves(self._mover)
            if step.spans:
                self._unread = step, self._runner.launch(step.admissions, step.spans)
                if self._mover is not None:
                    self._export_prompts(step, self._mover)
            elif previous is None and self._mover is not None and self._mover.busy:
                self._mover.wait()
            elif previous is None and self._masks.busy:
                self._masks.wait_for_any()
        if previous is not None:
            yield from self._read(*previous)

    def _plan_with_moves(self, mover: CacheMover) -> Step:
        for request in mover.advance():
            self._scheduler.finish_restore(request)
        step = self._scheduler.plan()
        mover.read(step.reads)
        for request in step.restoring:
            mover.restore(request)
        mover.clear_way(step.spans)
        return step

    def _export_prompts(self, step: Step, mover: CacheMover) -> None:
        """Queues reads right behind the step, for each prompt that it ends and that another engine is to get."""
        for request in step.requests:
            exported = request.export
            if exported is not None and request.num_computed >= request.prompt_length:
                request.export = None
                if exported.set_running_or_notify_cancel():
                    mover.export(self._scheduler.export(request), exported, request.model_identity)

    def _collect_masks(self) -> Iterator[Update]:
        for request, error in self._masks.collect():
            processor = self._open[request]
            self._remove(request)
            yield processor, processor.end("error", f"the grammar failed: {error}")

    def _read(self, step: Step, pending: PendingStep) -> Iterator[Update]:
        output = pending.wait()
        tokens = output.sampled.tokens.tolist()
        need_masks = []
        for row, (request, span) in enumerate(zip(step.requests, step.spans, strict=True)):
            processor = self._open.get(request)
            if processor is None:
                continue  # it ended after this step was launched, or in an earlier row
            if span.draft_depth:
                accepted = self._read_draft(request, output, row=row, depth=span.draft_depth)
                if not accepted:
                    continue
            if output.experts:
                processor.record_experts(output.experts[row])
            if span.targets:
                processor.record_prompt_logprobs(span.start, output.targets[row])

            if span.draft_depth:
                result = processor.advance(output.sampled, row)
            elif span.sample:
                self._scheduler.record_token(request, tokens[row])
                result = processor.advance(output.sampled, row)
                if processor.grammar is not None:
                    need_masks.append(request)
            elif span.start + span.length == request.max_length:
                result = processor.end("length")  # it only scores its prompt
            else:
                continue
            if processor.finished:
                self._remove(request)
            yield processor, result
        for request in need_masks:
            if request in self._open:
                self._masks.submit(request)

    def _read_draft(self, request: RequestState, output: StepOutput, *, row: int, depth: int) -> bool:
        """Records the check of a draft token, and tells whether this row's draw is the request's next token."""
        reached = output.kept[row - 1]
        accepted = output.kept[row]
        if accepted and request in self._masks.unmasked:
            # The draw had a stand-in for its mask. The device has gone on from it, so the request has to start again
            # from the tokens that the host trusts.
            self._scheduler.preempt(request)
            reached = False
            accepted = False
        next_token = int(output.sampled.tokens[row]) if accepted else None
        self._scheduler.record_draft(request, depth, reached=reached, next_token=next_token)
        return accepted

    def _remove(self, request: RequestState) -> None:
        del self._open[request]
        if request.has_grammar:
            self._masks.remove(request)
        self._scheduler.remove(request)
