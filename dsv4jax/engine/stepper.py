"""Keeps the devices busy: launches each step before it reads the one before."""

from collections.abc import Iterator

from dsv4jax.engine.contract import PendingStep, Runner
from dsv4jax.engine.frontend.output import OutputProcessor
from dsv4jax.engine.request import Result
from dsv4jax.engine.scheduler.scheduler import Scheduler, Step
from dsv4jax.engine.scheduler.sequence import Job

type Update = tuple[OutputProcessor, Result]


class Stepper:
    """Used from one thread."""

    def __init__(self, runner: Runner, scheduler: Scheduler):
        self._runner = runner
        self._scheduler = scheduler
        self._open: dict[Job, OutputProcessor] = {}
        self._unread: tuple[Step, PendingStep] | None = None

    @property
    def idle(self) -> bool:
        return not self._open and self._unread is None

    def add(self, completion: OutputProcessor) -> None:
        self._open[completion.job] = completion
        self._scheduler.add(completion.job)

    def abort(self, completion: OutputProcessor) -> list[Update]:
        if completion.finished:
            return []
        self._remove(completion.job)
        return [(completion, completion.end("abort"))]

    def step(self) -> Iterator[Update]:
        """Runs as it is iterated, which must be to the end."""
        previous, self._unread = self._unread, None
        # A grammar's mask depends on the last token, so under overlap such a request joins only every other step.
        # That costs the others nothing; but when they are few, it is cheaper for the devices to wait for the host.
        if previous is None or not self._scheduler.mostly_constrained():
            step = self._scheduler.plan()
            if step.spans:
                self._unread = step, self._runner.launch(step.admissions, step.spans)
        if previous is not None:
            yield from self._read(*previous)

    def _read(self, step: Step, pending: PendingStep) -> Iterator[Update]:
        output = pending.wait()
        tokens = output.sampled.tokens.tolist()
        for row, (job, span) in enumerate(zip(step.jobs, step.spans, strict=True)):
            if (completion := self._open.get(job)) is None:
                continue  # it ended after this step was launched
            if output.experts:
                completion.record_experts(output.experts[row])
            if span.targets:
                completion.score_prompt(span.start, output.targets[row])
            if depth := span.draft_depth:
                self._scheduler.record_guess(job, depth, tokens[row], *output.kept[row - 1 : row + 1])
                if not output.kept[row]:
                    continue
                result = completion.advance(output.sampled, row)
            elif span.sample:
                self._scheduler.record(job, tokens[row])
                result = completion.advance(output.sampled, row)
            elif span.start + span.length == job.max_length:
                result = completion.end("length")
            else:
                continue
            if completion.finished:
                self._remove(job)
            yield completion, result

    def _remove(self, job: Job) -> None:
        del self._open[job]
        self._scheduler.remove(job)
