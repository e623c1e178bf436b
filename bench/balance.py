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
from dsv4jax.engine.scheduler.routing_order import LoadEstimator, RoutingAwareOrder, hash_forecast
from dsv4jax.engine.scheduler.scheduler import Scheduler
from dsv4jax.engine.scheduler.sequence import Job
from dsv4jax.parallel.balance import ROWS_PER_READ, plan_placement
from dsv4jax.parallel.placement import MAX_REPLICAS, Placement

_FOLDER = flags.DEFINE_string("results", str(Path(__file__).parent / "results"), "The folder for balance.json.")

LAYERS, EXPERTS, K, DEVICES, DOMAINS, BATCH = 8, 256, 6, 8, 6, 80
_WORDS, _PROMPT = 512, 64  # tokens in each domain's own vocabulary, and in a prompt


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
        """[tokens, layers, k]"""
        noise = -np.log(rng.standard_exponential((len(domains), LAYERS, EXPERTS), np.float32) + 1e-30)
        return np.argpartition(-(self.preferences[domains] + noise), K)[..., :K]


def rows_by_place(placement: Placement, choices: np.ndarray) -> np.ndarray:
    """[layers, devices, places], with tokens dealt over an expert's copies as the model deals them."""
    places = placement.routes()[
        np.arange(LAYERS)[:, None], choices, np.arange(len(choices))[:, None, None] % MAX_REPLICAS
    ]
    counts = [np.bincount(own.ravel(), minlength=placement.experts[0].size) for own in places.swapaxes(0, 1)]
    return np.reshape(counts, placement.experts.shape)


def busiest(rows: np.ndarray) -> np.ndarray:
    """For each layer, the busiest device's rows over the mean."""
    return rows.sum(2).max(1) / rows.sum(2).mean(1)


def step_cost(rows: np.ndarray) -> float:
    """Of the slowest device in the average layer, in reads of one expert."""
    return float(((rows > 0) + rows / ROWS_PER_READ).sum(2).max(1).mean())


def placement_row(case: str, seen: Traffic, unseen: Traffic, spares: int, tokens: int = 20000) -> dict[str, Any]:
    rng, plain = np.random.default_rng(1), Placement.in_order(LAYERS, EXPERTS, DEVICES)
    counts = rows_by_place(plain, seen.choices(rng, seen.domains(rng, tokens))).reshape(LAYERS, EXPERTS)
    planned = plan_placement(counts, DEVICES, EXPERTS // DEVICES + spares, K, BATCH)
    choices, row = unseen.choices(rng, unseen.domains(rng, tokens)), dict[str, Any](case=case)
    for name, placement in (("before", plain), ("after", planned)):
        row[name] = round(float(busiest(rows_by_place(placement, choices)).max()), 3)
        steps = choices[: 50 * BATCH].reshape(-1, BATCH, LAYERS, K)
        row[f"decode_cost_{name}"] = round(float(np.mean([step_cost(rows_by_place(placement, s)) for s in steps])), 2)
    return row | {"spares_used": round(float(planned.copies.sum(1).mean() - EXPERTS), 1)}


def simulate(traffic: Traffic, forecast: LoadEstimator | None, requests: int = 1500) -> dict[str, float]:
    """Runs the engine's scheduler with a queue that never empties."""
    rng, placement = np.random.default_rng(2), Placement.in_order(LAYERS, EXPERTS, DEVICES)
    limits = Limits(DEVICES, BATCH // DEVICES, 64, 64, 4096, 256, 128, DOMAINS * _WORDS)
    scheduler = Scheduler(limits, prefix_cache=False, leveller=RoutingAwareOrder(forecast) if forecast else None)
    jobs = []
    for domain in traffic.domains(rng, requests):
        prompt = array("i", domain * _WORDS + rng.integers(_WORDS, size=_PROMPT))
        jobs.append(Job(prompt, _PROMPT, _PROMPT + int(rng.integers(8, 64)), SamplingParams(), 0))
        scheduler.add(jobs[-1])
    steps, rng = [], np.random.default_rng(3)
    while scheduler.stats().waiting:
        running = scheduler.plan().jobs
        steps.append(rows_by_place(placement, traffic.choices(rng, np.array([j.tokens[0] // _WORDS for j in running]))))
        for job in running:
            scheduler.record(job, 0)
            if len(job.tokens) == job.max_length:
                scheduler.remove(job)
    return {
        "busiest": round(float(np.mean([busiest(rows) for rows in steps])), 3),
        "decode_cost": round(float(np.mean([step_cost(rows) for rows in steps])), 2),
        "most_overtaken": max(job.overtaken for job in jobs),
    }


def admission_rows(traffic: Traffic) -> list[dict[str, Any]]:
    """The engine knows the first layer's routing, as if it were a hash layer. An oracle knows every layer's."""
    placement = Placement.in_order(LAYERS, EXPERTS, DEVICES)
    table = traffic.choices(np.random.default_rng(4), np.arange(DOMAINS * _WORDS) // _WORDS).swapaxes(0, 1)
    before, rows = simulate(traffic, None), []
    for case, layers in (("admission/hash_layers", 1), ("admission/oracle", LAYERS)):
        after = simulate(traffic, hash_forecast(table[:layers], placement))
        costs = {"decode_cost_before": before["decode_cost"], "decode_cost_after": after["decode_cost"]}
        loads = {"case": case, "before": before["busiest"], "after": after["busiest"]}
        rows.append(loads | costs | {"most_overtaken": after["most_overtaken"]})
    return rows


def main(_: list[str]) -> None:
    zipf, clustered = Traffic.zipf(np.random.default_rng(0)), Traffic.clustered(np.random.default_rng(0))
    rows = [
        placement_row("zipf", zipf, zipf, 2),
        placement_row("clustered", clustered, clustered, 2),
    ]
    variations = [
        placement_row("zipf/no_spares", zipf, zipf, 0),
        placement_row("clustered/mix_reversed", clustered, dataclasses.replace(clustered, mix=clustered.mix[::-1]), 2),
    ]
    tables = {"rows": rows, "variations": variations, "admission": admission_rows(clustered)}
    print(*(row for table in tables.values() for row in table), sep="\n")
    results = {"device": "none", "versions": {"numpy": np.__version__}, "command": "python -m bench.balance"}
    Path(_FOLDER.value, "balance.json").write_text(json.dumps(results | tables, indent=1) + "\n")


if __name__ == "__main__":
    app.run(main)
