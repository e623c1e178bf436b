"""Replays agents' conversations through the engine's own scheduler and prefix cache, with a clock for the devices."""

import collections
import dataclasses
import functools
import heapq
import json
import random
from array import array
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax

from bench.timing import RESULTS
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.cost import CostModel, Load
from dsv4jax.engine.contract import BLOCKS_PER_LAUNCH, Limits, Pool
from dsv4jax.engine.device.blocks import block_words
from dsv4jax.engine.request import SamplingParams
from dsv4jax.engine.runner.programs import empty_state
from dsv4jax.engine.scheduler import Scheduler
from dsv4jax.engine.scheduler.host_cache import HostCache
from dsv4jax.engine.scheduler.state import RequestState
from dsv4jax.plan.capacity import planning_context
from dsv4jax.plan.replay import Planned, Totals, describe

_CONTEXT_ROUNDING = 8192  # so that few different steps have to be priced
_PRIMED_AT_ONCE = 16


class Agents(NamedTuple):
    """The traffic. Each length is drawn evenly from its two bounds, which are included."""

    conversations: int  # that are open at any time
    system_tokens: int = 8192  # with which every conversation begins
    added_tokens: tuple[int, int] = (512, 3584)  # by a tool or a person, in each turn
    output_tokens: tuple[int, int] = (128, 384)
    longest: int = 131072  # a conversation that would pass this length gives way to a new one
    pause_s: float = 300  # the mean time from a reply to the next turn; it is drawn from an exponential distribution


class Tier(NamedTuple):
    """The host tier of a replay."""

    capacity_bytes: int
    block_words: Mapping[Pool, int]
    restored_bytes_per_s: float  # over the whole node, since one set of threads serves all ranks

    @classmethod
    def measured(cls, costs: CostModel, limits: Limits, *, capacity_bytes: int) -> Self:
        """Returns a tier that restores as fast as `bench.transfer` found."""
        state = jax.eval_shape(functools.partial(empty_state, planning_context(costs), limits))
        rows = json.loads((RESULTS / "transfer.json").read_text("utf-8"))["rows"]
        row = next(row for row in rows if row["case"] == "restore/T=131072")
        rate = (131072 // PAGE_TOKENS - 1) * row["page_bytes"] / (row["us"] - row["floor_us"]) * 1e6
        return cls(capacity_bytes, {pool: block_words(state, costs.config, pool) for pool in BLOCKS_PER_LAUNCH}, rate)


@dataclasses.dataclass(frozen=True)
class Turns:
    """The means over a stretch of turns."""

    per_second: float
    prefill_cost_s: float  # of the whole mesh's time; a step's decodes are charged what they would take alone
    first_token_s: float
    token_s: float
    hit_rate: float  # the share of the prompts' tokens that were not computed
    restored_share: float  # the share of them that came from the host tier


def replay_agents(limits: Limits, agents: Agents, step_seconds: Callable[[Load], float], *, tier: Tier | None) -> Turns:
    """Returns the means over one turn for each agent, after as many to warm up. Only the arguments decide them."""
    node = _Node(limits, agents, functools.cache(step_seconds), tier)
    node.prime()
    node.run(agents.conversations)
    start_s = node.clock_s
    turns_before = node.turns
    before = node.scheduler.stats()
    totals = node.run(agents.conversations)
    after = node.scheduler.stats()
    turns = node.turns - turns_before
    prompt_tokens = after.prompt_tokens_total - before.prompt_tokens_total
    return Turns(
        per_second=turns / (node.clock_s - start_s),
        prefill_cost_s=totals.prefill_s / totals.first_tokens,
        first_token_s=totals.first_token_wait_s / totals.first_tokens,
        token_s=totals.token_wait_s / totals.later_tokens,
        hit_rate=(after.cached_tokens_total - before.cached_tokens_total) / prompt_tokens,
        restored_share=(after.restored_pages_total - before.restored_pages_total) * PAGE_TOKENS / prompt_tokens,
    )


class _Paused(NamedTuple):
    """A conversation between two turns. Its digests stand for its tokens, which would take too much memory."""

    until_s: float
    length: int
    page_digests: list[bytes]


class _Node:
    """The scheduler and its agents. Every token is 0, but for one that tells each conversation from the others."""

    def __init__(self, limits: Limits, agents: Agents, step_seconds: Callable[[Load], float], tier: Tier | None):
        host_cache = None if tier is None else HostCache(tier.capacity_bytes, tier.block_words)
        self.scheduler = Scheduler(limits, prefix_cache=True, host_cache=host_cache)
        self.clock_s = 0.0
        self.turns = 0  # that have ended
        self._limits = limits
        self._agents = agents
        self._step_seconds = step_seconds
        self._tier = tier
        self._rng = random.Random(0)
        self._params = SamplingParams()
        self._conversations = 0
        self._paused: list[_Paused] = []  # a heap
        self._awaiting_first_token: dict[RequestState, float] = {}  # with the time of arrival
        self._decoding: set[RequestState] = set()
        self._restoring: collections.deque[tuple[float, RequestState]] = collections.deque()  # with the time of the end
        self._unread: Planned | None = None

    def prime(self) -> None:
        """Computes a conversation of a random length for each agent. Then all of them pause."""
        agents = self._agents
        for first in range(0, agents.conversations, _PRIMED_AT_ONCE):
            count = min(_PRIMED_AT_ONCE, agents.conversations - first)
            for _ in range(count):
                length = self._rng.randint(agents.system_tokens + 1, agents.longest - 1)
                self._send(length, [], output_tokens=1, arrival_s=self.clock_s)
            self.run(count, resume=False)
        self._paused = sorted(paused._replace(until_s=self._end_of_pause()) for paused in self._paused)

    def run(self, turns: int, *, resume: bool = True) -> Totals:
        """Steps until this many more turns have ended. As in the engine, a step is planned before the last is read."""
        totals = Totals()
        last_turn = self.turns + turns
        while self.turns < last_turn:
            while resume and self._paused and self._paused[0].until_s <= self.clock_s:
                self._resume(heapq.heappop(self._paused))
            previous = self._unread
            self._unread = self._plan()
            if previous is not None:
                self._charge(previous, totals)
                self._read(previous, totals)
            elif self._unread is None:
                events = [self._restoring[0][0]] if self._restoring else []
                self.clock_s = min(events + [paused.until_s for paused in self._paused[:1] if resume])
        return totals

    def _end_of_pause(self) -> float:
        return self.clock_s + self._rng.expovariate(1 / self._agents.pause_s)

    def _resume(self, paused: _Paused) -> None:
        agents = self._agents
        added = self._rng.randint(*agents.added_tokens)
        output_tokens = self._rng.randint(*agents.output_tokens)
        if paused.length + added + output_tokens > agents.longest:
            paused = paused._replace(length=agents.system_tokens, page_digests=[])
        self._send(paused.length + added, paused.page_digests, output_tokens=output_tokens, arrival_s=paused.until_s)

    def _send(self, length: int, page_digests: list[bytes], *, output_tokens: int, arrival_s: float) -> None:
        tokens = array("i", [0]) * length
        if len(page_digests) * PAGE_TOKENS <= self._agents.system_tokens:
            self._conversations += 1
            tokens[self._agents.system_tokens] = self._conversations
        request = RequestState(
            tokens=tokens,
            prompt_length=length,
            max_length=length + output_tokens,
            params=self._params,
            seed=0,
            page_digests=page_digests,
        )
        request.hash_pages()
        self.scheduler.add(request)
        self._awaiting_first_token[request] = arrival_s

    def _plan(self) -> Planned | None:
        while self._restoring and self._restoring[0][0] <= self.clock_s:
            _, request = self._restoring.popleft()
            if request.restore:
                self.scheduler.finish_restore(request)
        step = self.scheduler.plan()
        for request in step.restoring:
            assert self._tier is not None
            size = sum(4 * self._tier.block_words[move.host.pool] for move in request.restore)
            start_s = self._restoring[-1][0] if self._restoring else self.clock_s
            self._restoring.append((start_s + size / self._tier.restored_bytes_per_s, request))
        if not step.spans:
            return None
        context = sum(request.prompt_length for request in self._decoding) / max(len(self._decoding), 1)
        return describe(
            step,
            self._limits,
            awaiting_first_token=self._awaiting_first_token,
            decode_context=round(context / _CONTEXT_ROUNDING) * _CONTEXT_ROUNDING,
        )

    def _charge(self, step: Planned, totals: Totals) -> None:
        seconds = self._step_seconds(step.load)
        self.clock_s += seconds
        totals.token_wait_s += seconds * len(self._decoding)
        totals.add_cost(step, self._limits, self._step_seconds)

    def _read(self, step: Planned, totals: Totals) -> None:
        for request in step.sampling:
            self.scheduler.record_token(request, 0)
            if request in self._decoding:
                totals.later_tokens += 1
            else:
                totals.first_tokens += 1
                totals.first_token_wait_s += self.clock_s - self._awaiting_first_token.pop(request)
                self._decoding.add(request)
            if len(request.tokens) == request.max_length:
                self.scheduler.remove(request)
                self._decoding.remove(request)
                heapq.heappush(self._paused, _Paused(self._end_of_pause(), request.max_length, request.page_digests))
                self.turns += 1
