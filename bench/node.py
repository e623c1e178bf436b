"""Estimates a node of eight under mixed traffic, by replaying the real scheduler over one rank's measured steps.

python -m bench.node --measure    # on a GPU: times the steps, and writes them to bench/results/node.json
python -m bench.node              # anywhere: replays over the steps in that file, and adds the results to it
python -m bench.node --agents N   # anywhere: replays agents with and without the host tier, and writes agents.json
python -m bench.node --modelled   # anywhere: replays over the cost model's steps, and writes nothing

Compiling takes most of `--measure`. `--compile_only` does that ahead, in several processes and with no weights, into
the folder `--programs`.
"""

import dataclasses
import functools
import json
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from absl import app, flags

from bench import node_agents, node_steps
from bench.node_prices import MeasuredSteps
from bench.step_cases import CONTEXT, RANKS
from bench.timing import RESULTS, Row, write_results
from dsv4jax.config import FLASH
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.cost import GPUS, CostModel, Load
from dsv4jax.diagnose.one_rank import one_rank
from dsv4jax.diagnose.workload import HEADROOM
from dsv4jax.engine.contract import Limits
from dsv4jax.engine.runner.sizing import plan_limits
from dsv4jax.engine.scheduler.step_size import PrefillDelay
from dsv4jax.parallel import DEFAULT_EXCHANGE
from dsv4jax.parallel.dispatch import DISPATCHERS
from dsv4jax.plan.capacity import planning_context
from dsv4jax.plan.forecast import Scenario, forecast
from dsv4jax.plan.replay import Traffic, replay

_MEASURE = flags.DEFINE_bool("measure", False, "Time the steps on this machine's GPU.")
_COMPILE_ONLY = flags.DEFINE_bool("compile_only", False, "Compile the steps into --programs, for --measure.")
_MODELLED = flags.DEFINE_bool("modelled", False, "Take the steps' times from the cost model, and write no results.")
flags.mark_bool_flags_as_mutual_exclusive([_MEASURE, _COMPILE_ONLY, _MODELLED])
_PROGRAMS = flags.DEFINE_string("programs", None, "A folder that keeps the compiled steps.")
_PROCESSES = flags.DEFINE_integer("processes", 8, "Of --compile_only. Each takes 0.5 GB of the GPU.", lower_bound=1)
_CLIENTS = flags.DEFINE_multi_integer("clients", [1, 16, 64, 256], "The C of a case; repeatable.", lower_bound=1)
_REQUESTS = flags.DEFINE_integer("requests", 512, "How many requests a case averages over.", lower_bound=1)
_PROMPT_TOKENS = flags.DEFINE_integer("prompt_tokens", CONTEXT, "The mean; they vary by a quarter.", lower_bound=4)
_OUTPUT_TOKENS = flags.DEFINE_integer("output_tokens", 1024, "The mean; they vary by half.", lower_bound=4)
_AGENTS = flags.DEFINE_multi_integer("agents", [], "Replay this many agents instead; repeatable.", lower_bound=1)
_HOST_CACHE_GB = flags.DEFINE_float("host_cache_gb", 1000, "The host tier of those replays.", lower_bound=1)
_EXCHANGE = flags.DEFINE_enum("exchange", DEFAULT_EXCHANGE, list(DISPATCHERS), "As the server's flag.")
_ACTIVATIONS = flags.DEFINE_enum("activations", "fp8", ["bf16", "fp8"], "Of the steps to measure or to model.")
_MAX_PREFILL_DELAY_MS = flags.DEFINE_float("max_prefill_delay_ms", None, "As the server's flag.", lower_bound=0.001)
_MAX_BATCH_SIZE = flags.DEFINE_integer("max_batch_size", None, "As the server's flag.", lower_bound=2 * RANKS)
_CHUNK_SIZE = flags.DEFINE_integer("chunk_size", None, "As the server's flag.")
_TOKEN_BUCKETS = flags.DEFINE_multi_integer("token_buckets", None, "As the server's flag, but repeatable.")
_BACKEND = flags.DEFINE_enum("backend", "pallas", ["pallas", "triton", "xla"], "The kernels to measure.")
_OVERRIDES = flags.DEFINE_string("config_overrides", "{}", "JSON: fields of Flash's config to replace.")
_FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder of node.json.")

_FREE_BYTES = 50 * 10**9  # of an H100, once Flash is loaded
_BOUNDED_CLIENTS = 64
_BOUNDS_MS = (60, 40, 25)  # of --max_prefill_delay_ms, for further cases with that many clients
_PEER = "SGLang, as published, with MTP"
_PEER_TOKEN_US = {1: 3_200, 16: 8_500, 64: 23_000}  # by clients, for 8K tokens in and 1K out on eight H100s

type _StepSeconds = Callable[[Load], float]


def _limits(costs: CostModel, context_parallel: bool, cache_tokens: int | None = None) -> Limits:
    return plan_limits(
        planning_context(costs),
        max_batch_size=_MAX_BATCH_SIZE.value,
        max_context=None,
        chunk_size=_CHUNK_SIZE.value,
        cache_tokens=cache_tokens,
        free_bytes=_FREE_BYTES,
        token_buckets=_TOKEN_BUCKETS.value,
        context_parallel=context_parallel,
    )


def _measure(costs: CostModel) -> None:
    """Times the steps and writes the results, or only compiles them."""
    context = _PROMPT_TOKENS.value
    server = _limits(costs, context_parallel=True)
    cache_tokens = server.slots * (max(context, server.chunk_size) + HEADROOM + PAGE_TOKENS)
    jobs = node_steps.plan_jobs(
        _limits(costs, True, cache_tokens), _limits(costs, False, cache_tokens), context=context
    )
    make_model = functools.partial(
        one_rank, costs.config, RANKS, _BACKEND.value, exchange=_EXCHANGE.value, activations=costs.activations
    )
    folder = Path(_PROGRAMS.value) if _PROGRAMS.value else None
    if _COMPILE_ONLY.value:
        if folder is None:
            raise app.UsageError("--compile_only needs --programs, the folder to compile into")
        node_steps.compile_ahead(make_model, jobs, folder=folder, processes=_PROCESSES.value)
        return

    rows = []
    for row in node_steps.measure(make_model(), jobs, folder=folder):
        print(f"{row['case']:56}{row['us'] / 1e3:9.2f} ms", flush=True)
        rows.append(row | {"exchange": _EXCHANGE.value, "activations": costs.activations})
        write_results("node", rows, folder=Path(_FOLDER.value))  # so that a run which is cut short loses nothing


def _cases(costs: CostModel, without_exchange: _StepSeconds, with_exchange: _StepSeconds) -> Iterator[Row]:
    if _AGENTS.value:
        return _agent_cases(costs, with_exchange)
    return _replay_cases(costs, without_exchange, with_exchange)


def _replay_cases(costs: CostModel, without_exchange: _StepSeconds, with_exchange: _StepSeconds) -> Iterator[Row]:
    """Yields each case with context-parallel prefill, then each without, and then some with a bound on the delay."""
    prompt = _PROMPT_TOKENS.value
    scenario = Scenario(prompt, _OUTPUT_TOKENS.value, max_prefill_delay_ms=_MAX_PREFILL_DELAY_MS.value)
    for context_parallel, suffix in ((True, ""), (False, "/no_context_parallel")):
        limits = _limits(costs, context_parallel)
        alone = Traffic(clients=1, prompt_tokens=(prompt, prompt), output_tokens=(1, 1))
        yield {
            "case": f"prompt/T={prompt}{suffix}",
            "us": _us(replay(limits, alone, without_exchange, requests=1).first_token_s),
            "first_token_us": _us(replay(limits, alone, with_exchange, requests=1).first_token_s),
        }
        variant = dataclasses.replace(scenario, context_parallel=context_parallel)
        for clients in _CLIENTS.value:
            yield {"case": f"replay/C={clients}{suffix}"} | _traffic_figures(costs, with_exchange, clients, variant)
    if _BOUNDED_CLIENTS in _CLIENTS.value:
        for delay_ms in _BOUNDS_MS:
            variant = dataclasses.replace(scenario, max_prefill_delay_ms=delay_ms)
            figures = _traffic_figures(costs, with_exchange, _BOUNDED_CLIENTS, variant)
            yield {"case": f"replay/C={_BOUNDED_CLIENTS}/delay={delay_ms}"} | figures


def _traffic_figures(costs: CostModel, step_seconds: _StepSeconds, clients: int, scenario: Scenario) -> Row:
    """Replays lengths around the scenario's, and adds what `plan` predicts for it."""
    prompt = scenario.prompt_tokens
    output = scenario.output_tokens
    delay_ms = scenario.max_prefill_delay_ms
    times = replay(
        _limits(costs, scenario.context_parallel is not False),
        Traffic(clients, (prompt * 3 // 4, prompt * 5 // 4), (output // 2, output * 3 // 2)),
        step_seconds,
        requests=_REQUESTS.value,
        prefill_delay=None if delay_ms is None else PrefillDelay(delay_ms / 1000, costs.prefill_seconds),
    )
    planned = forecast(costs, clients, scenario)
    is_peers_traffic = (prompt, output) == (_PROMPT_TOKENS.default, _OUTPUT_TOKENS.default)
    peer_us = _PEER_TOKEN_US.get(clients) if is_peers_traffic else None
    return {
        "us": _us(times.token_s),
        "first_token_us": _us(times.first_token_s),
        "longest_token_us": _us(times.longest_token_s),
        "real_share": round(times.real_share, 3),
        "planned_us": planned and _us(planned.mixed.token_s),
        "planned_first_token_us": planned and _us(planned.mixed.first_token_s),
        "max_prefill_delay_ms": delay_ms,
        "peer": _PEER if peer_us else None,
        "peer_us": peer_us,
    }


def _agent_cases(costs: CostModel, step_seconds: _StepSeconds) -> Iterator[Row]:
    """Yields each number of agents with the host tier, whose peer is the same traffic without it."""
    limits = _limits(costs, context_parallel=True)
    tier = node_agents.Tier.measured(costs, limits, capacity_bytes=round(_HOST_CACHE_GB.value * 1e9))
    for agents in _AGENTS.value:
        traffic = node_agents.Agents(agents)
        without = _agent_figures(node_agents.replay_agents(limits, traffic, step_seconds, tier=None))
        yield {"case": f"agents/A={agents}/no_host_cache"} | without
        figures = _agent_figures(node_agents.replay_agents(limits, traffic, step_seconds, tier=tier))
        peer = {"peer": "no host tier", "peer_us": without["us"]}
        yield {"case": f"agents/A={agents}"} | figures | peer | {"host_cache_gb": _HOST_CACHE_GB.value}


def _agent_figures(turns: node_agents.Turns) -> Row:
    return {
        "us": _us(1 / turns.per_second),
        "prefill_us": _us(turns.prefill_cost_s),
        "first_token_us": _us(turns.first_token_s),
        "token_us": _us(turns.token_s),
        "hit_rate": round(turns.hit_rate, 4),
        "restored_share": round(turns.restored_share, 4),
    }


def _us(seconds: float) -> float:
    return round(seconds * 1e6, 1)


def _show(row: Row) -> None:
    what = f"a token, {row['real_share']:4.0%} real" if "real_share" in row else "with no exchange"
    if "hit_rate" in row:
        what = f"a turn, {row['hit_rate']:4.0%} hits"
    times = f"{row['us'] / 1e3:7.1f} ms {what:18} first token in {row['first_token_us'] / 1e3:5.0f} ms"
    print(f"{row['case']:36}{times}", flush=True)


def main(_: list[str]) -> None:
    logging.getLogger("jax").setLevel(logging.WARNING)
    if _COMPILE_ONLY.value:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    config = FLASH.override(json.loads(_OVERRIDES.value))
    costs = CostModel(
        config, GPUS["H100"], RANKS, dispatcher=DISPATCHERS[_EXCHANGE.value], activations=_ACTIVATIONS.value
    )
    if _MODELLED.value:
        print("Every time below comes from the cost model. None is measured.")
        for row in _cases(costs, dataclasses.replace(costs, exchanges=False).mixed_seconds, costs.mixed_seconds):
            _show(row)
        return

    if _MEASURE.value or _COMPILE_ONLY.value:
        _measure(costs)
        return

    file = Path(_FOLDER.value) / "node.json"
    if not file.exists():
        raise app.UsageError(f"{file} does not exist: pass --measure on a GPU, or --modelled")
    results = json.loads(file.read_text("utf-8"))
    rows = [row for row in results["rows"] if row["case"].startswith("step/")]
    if rows[0]["exchange"] != _EXCHANGE.value:
        raise app.UsageError(f"the steps in {file} were measured with --exchange {rows[0]['exchange']}")
    costs = dataclasses.replace(costs, activations=rows[0].get("activations", "bf16"))
    steps = MeasuredSteps(rows, costs)
    measured = f"measured in {costs.activations} on one {results['device']}"
    print(f"An estimate: the steps were {measured}, and the exchange is modelled.")
    if _AGENTS.value:
        file = file.with_name("agents.json")
        results["command"] = shlex.join(["python", "-m", "bench.node", *sys.argv[1:]])
        rows = []
    for row in _cases(costs, steps.without_exchange, steps.with_exchange):
        _show(row)
        rows.append(row | {"estimate": True} | {key: row.get(key) for key in ("floor_us", "peer", "peer_us")})
    file.write_text(json.dumps(results | {"rows": rows}, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    app.run(main)
