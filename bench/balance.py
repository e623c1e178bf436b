"""Judges expert placement and routing-aware admission on synthetic routing: `python -m bench.balance`. Needs no GPU.

Plans are made from one sample of traffic and judged on another. Times are the cost model's, and none is measured.
"""

import dataclasses
import json
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from dsv4jax.engine.contract import Limits
from dsv4jax.engine.request import SamplingParams
from dsv4jax.engine.scheduler import Scheduler
from dsv4jax.engine.scheduler.routing_order import LoadEstimator, RoutingAwareOrder, hash_load_estimator
from dsv4jax.engine.scheduler.state import RequestState
from dsv4jax.parallel.balance import ROWS_PER_READ, plan_placement
from dsv4jax.parallel.placement import MAX_REPLICAS, Placement

_FOLDER = flags.DEFINE_string("results", str(Path(__file__).parent / "results"), "The folder for balance.json.")

LAYERS = 8
EXPERTS = 256
K = 6  # experts that a token chooses
DEVICES = 8
DOMAINS = 6
BATCH = 80
_WORDS = 512  # tokens in each domain's own vocabulary
_PROMPT = 64  # tokens in a prompt


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Each domain has its own tokens. A token's experts are drawn afresh each time, by its domain's preferences."""

    preferences: np.ndarray  # [domains, layers, experts], as logarithms
    mix: np.ndarray  # the domains' shares

    @classmethod
    def zipf(cls, rng: np.random.Generator) -> "Traffic":
        """The n-th most popular expert of a layer has the weight 1 / n."""
        return cls(-np.log(1 + rng.random((1, LAYERS, EXPERTS)).argsort()), np.ones(1))

    @classmethod
    def clustered(cls, rng: np.random.Generator) -> "Traffic":
        """Each domain likes a run of 24 neighbouring experts 20 times as much as the rest. Shares fall as 1 / n."""
        liked = (np.arange(EXPERTS) - rng.integers(EXPERTS, size=(DOMAINS, LAYERS, 1))) % EXPERTS < 24
        shares = 1 / np.arange(1, DOMAINS + 1)
        return cls(np.log(20) * liked + rng.normal(0, 0.5, liked.shape), shares / shares.sum())

    def domains(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.choice(len(self.mix), count, p=self.mix)

    def choices(self, rng: np.random.Generator, domains: np.ndarray) -> np.ndarray:
        """Draws the experts of one token from each of these domains, as [tokens, layers, k]."""
        noise = -np.log(rng.standard_exponential((len(domains), LAYERS, EXPERTS), np.float32) + 1e-30)
        return np.argpartition(-(self.preferences[domains] + noise), K)[..., :K]


def rows_by_slot(placement: Placement, choices: np.ndarray) -> np.ndarray:
    """Counts each expert slot's rows, as [layers, devices, slots]. Tokens go to an expert's replicas in turn."""
    layer = np.arange(LAYERS)[:, None]
    replica = np.arange(len(choices))[:, None, None] % MAX_REPLICAS
    slots = placement.routes()[layer, choices, replica]
    counts = [np.bincount(own.ravel(), minlength=placement.experts[0].size) for own in slots.swapaxes(0, 1)]
    return np.reshape(counts, placement.experts.shape)


def busiest(rows: np.ndarray) -> np.ndarray:
    """Returns, for each layer, the busiest device's rows over the mean."""
    device_rows = rows.sum(2)
    return device_rows.max(1) / device_rows.mean(1)


def step_cost(rows: np.ndarray) -> float:
    """Returns the cost of the slowest device in the average layer, in reads of one expert."""
    slot_costs = (rows > 0) + rows / ROWS_PER_READ
    return float(slot_costs.sum(2).max(1).mean())


def placement_row(case: str, seen: Traffic, unseen: Traffic, *, spares: int, tokens: int = 20000) -> dict[str, Any]:
    """Plans a placement from the `seen` traffic, and compares it with the default one on the `unseen`."""
    rng = np.random.default_rng(1)
    default = Placement.in_order(LAYERS, EXPERTS, DEVICES)
    counts = rows_by_slot(default, seen.choices(rng, seen.domains(rng, tokens))).reshape(LAYERS, EXPERTS)
    planned = plan_placement(counts, DEVICES, EXPERTS // DEVICES + spares, k=K, batch=BATCH)
    choices = unseen.choices(rng, unseen.domains(rng, tokens))
    steps = choices[: 50 * BATCH].reshape(-1, BATCH, LAYERS, K)
    row: dict[str, Any] = {"case": case}
    for name, placement in (("before", default), ("after", planned)):
        costs = [step_cost(rows_by_slot(placement, step)) for step in steps]
        row[name] = round(float(busiest(rows_by_slot(placement, choices)).max()), 3)
        row[f"decode_cost_{name}"] = round(float(np.mean(costs)), 2)
    row["spares_used"] = round(float(planned.copies.sum(1).mean() - EXPERTS), 1)
    return row


def simulate(traffic: Traffic, forecast: LoadEstimator | None, num_requests: int = 1500) -> dict[str, float]:
    """Runs the engine's scheduler until its queue is empty, in the order of arrival or by `forecast`."""
    limits = Limits(
        dp_size=DEVICES,
        slots=BATCH // DEVICES,
        pages=64,
        window_blocks=64,
        chunk_size=4096,
        max_context=256,
        window=128,
        vocab_size=DOMAINS * _WORDS,
    )
    scheduler = Scheduler(limits, prefix_cache=False, admission_order=RoutingAwareOrder(forecast) if forecast else None)
    rng = np.random.default_rng(2)
    requests = []
    for domain in traffic.domains(rng, num_requests):
        prompt = array("i", domain * _WORDS + rng.integers(_WORDS, size=_PROMPT))
        max_length = _PROMPT + int(rng.integers(8, 64))
        request = RequestState(prompt, prompt_length=_PROMPT, max_length=max_length, params=SamplingParams(), seed=0)
        requests.append(request)
        scheduler.add(request)

    placement = Placement.in_order(LAYERS, EXPERTS, DEVICES)
    rng = np.random.default_rng(3)
    steps = []
    while scheduler.stats().waiting:
        running = scheduler.plan().requests
        domains = np.array([request.tokens[0] // _WORDS for request in running])
        steps.append(rows_by_slot(placement, traffic.choices(rng, domains)))
        for request in running:
            scheduler.record_token(request, 0)
            if len(request.tokens) == request.max_length:
                scheduler.remove(request)
    return {
        "busiest": round(float(np.mean([busiest(rows) for rows in steps])), 3),
        "decode_cost": round(float(np.mean([step_cost(rows) for rows in steps])), 2),
        "most_overtaken": max(request.times_overtaken for request in requests),
    }


def admission_rows(traffic: Traffic) -> list[dict[str, Any]]:
    """Judges admission by routing twice: knowing the first layer's routing, as of a hash layer, and every layer's."""
    placement = Placement.in_order(LAYERS, EXPERTS, DEVICES)
    table = traffic.choices(np.random.default_rng(4), np.arange(DOMAINS * _WORDS) // _WORDS).swapaxes(0, 1)
    before = simulate(traffic, None)
    rows = []
    for case, layers in (("admission/hash_layers", 1), ("admission/oracle", LAYERS)):
        after = simulate(traffic, hash_load_estimator(table[:layers], placement))
        rows.append(
            {
                "case": case,
                "before": before["busiest"],
                "after": after["busiest"],
                "decode_cost_before": before["decode_cost"],
                "decode_cost_after": after["decode_cost"],
                "most_overtaken": after["most_overtaken"],
            }
        )
    return rows


def main(_: list[str]) -> None:
    zipf = Traffic.zipf(np.random.default_rng(0))
    clustered = Traffic.clustered(np.random.default_rng(0))
    mix_reversed = dataclasses.replace(clustered, mix=clustered.mix[::-1])
    tables = {
        "rows": [
            placement_row("zipf", seen=zipf, unseen=zipf, spares=2),
            placement_row("clustered", seen=clustered, unseen=clustered, spares=2),
        ],
        "variations": [
            placement_row("zipf/no_spares", seen=zipf, unseen=zipf, spares=0),
            placement_row("clustered/mix_reversed", seen=clustered, unseen=mix_reversed, spares=2),
        ],
        "admission": admission_rows(clustered),
    }
    for table in tables.values():
        print(*table, sep="\n")
    results = {"device": "none", "versions": {"numpy": np.__version__}, "command": "python -m bench.balance"}
    Path(_FOLDER.value, "balance.json").write_text(json.dumps(results | tables, indent=1) + "\n")


if __name__ == "__main__":
    app.run(main)
