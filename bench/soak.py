"""Soaks a running dsv4jax server with mixed requests, some of which the client drops.

dsv4jax serve --mesh 8 --max_context 1024 --chunk_size 32 --max_batch_size 128 --cache_tokens 2048
python bench/soak.py --url http://127.0.0.1:8000 --requests 5000 --concurrency 128

It passes if no other request fails, nothing compiles, every page returns, the server's memory stays flat, and some
request was preempted. For the last, the server needs a KV cache with fewer pages than the requests that it runs.
"""

import asyncio
import collections
import json
import os
import random
import shlex
import string
import sys
import time
from pathlib import Path
from typing import Any

import aiohttp
from absl import app, flags
from prometheus_client.parser import text_string_to_metric_families

_URL = flags.DEFINE_string("url", "http://127.0.0.1:8000", "An otherwise idle server with a context of 1024 or more.")
_REQUESTS = flags.DEFINE_integer("requests", 5000, "Requests in all.", lower_bound=10)
_CONCURRENCY = flags.DEFINE_integer("concurrency", 128, "Requests open at once.", lower_bound=1)
_DROP_EVERY = flags.DEFINE_integer("drop_every", 10, "The client drops one request in this many.", lower_bound=2)
_MAX_GROWTH = flags.DEFINE_float("max_growth", 0.05, "Most that resident memory may grow after the first fifth.")
_SEED = flags.DEFINE_integer("seed", 0, "Seed of the mix.")
_OUTPUT = flags.DEFINE_string("output", None, "A JSON file for the results.")

_PAGE_TOKENS = 256
_SETTLE_S = 60  # for the server to become idle after the last request
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_SAMPLING: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"top_p": 0.9, "seed": 1},
    {"top_k": 20, "min_p": 0.01},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    {"logit_bias": {"70": 5}},
]
_EXTRAS: dict[str, list[dict[str, Any]]] = {
    "/v1/completions": [{}, {}, {"n": 2}, {"logprobs": 3}, {"logprobs": 1, "echo": True}, {"regex": "[a-z]{3,9}"}],
    "/v1/chat/completions": [
        {},
        {"logprobs": True, "top_logprobs": 2},
        {"reasoning_effort": "none", "stop": ["e"]},
        {"reasoning_effort": "none", "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    ],
    "/v1/responses": [{}, {"reasoning": {"effort": "none"}}],
    "/v1/messages": [{}, {"thinking": {"type": "disabled"}}],
}
_LAST_EVENTS = ("data: [DONE]", "event: response.completed", "event: response.incomplete", "event: message_stop")


def _make_request(rng: random.Random, openings: list[str]) -> tuple[str, dict[str, Any]]:
    """Returns a path and a body. One in eight prompts opens with a shared page, and one in sixteen is long."""
    if rng.random() < 1 / 8:
        return "/v1/completions", _outgrows_its_page(rng)
    opening = rng.choice(openings) if rng.random() < 1 / 8 else ""
    longest = 400 if rng.random() < 1 / 16 else 40
    text = opening + "".join(rng.choices(string.ascii_letters, k=rng.randint(1, longest)))
    (path,) = rng.choices(list(_EXTRAS), weights=(4, 4, 1, 1))
    prompts: dict[str, dict[str, Any]] = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}
    body = prompts.get(path, {"messages": [{"role": "user", "content": text}]})
    body |= {_limit_field(path): rng.randint(1, 24), "stream": rng.random() < 0.5}
    return path, body | rng.choice(_SAMPLING) | rng.choice(_EXTRAS[path])


def _outgrows_its_page(rng: random.Random) -> dict[str, Any]:
    """Returns a completion that needs a second page while it decodes. If none is free, the server must preempt."""
    prompt = rng.choices(range(2, 256), k=_PAGE_TOKENS - rng.randint(8, 16))
    body = {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "stream": rng.random() < 0.5}
    return body | rng.choice(_SAMPLING)


def _limit_field(path: str) -> str:
    return "max_output_tokens" if path == "/v1/responses" else "max_tokens"


async def _finish(session: aiohttp.ClientSession, path: str, body: dict[str, Any]) -> str:
    async with session.post(path, json=body) as response:
        text = await response.text()
    whole = any(event in text for event in _LAST_EVENTS) if body["stream"] else '"usage"' in text
    return "completed" if response.status == 200 and whole else f"{path} {response.status}: {text[-200:]}"


async def _drop(session: aiohttp.ClientSession, path: str, body: dict[str, Any], after_s: float | None) -> str:
    """Drops a request after `after_s`, wherever it is by then, or at its first output if that is None."""
    body = {key: value for key, value in body.items() if key not in ("stop", "regex", "response_format")}
    body |= {_limit_field(path): 256, "ignore_eos": True} | ({"stream": True} if after_s is None else {})
    try:
        async with asyncio.timeout(after_s), session.post(path, json=body) as response:
            if response.status != 200:
                return f"{path} {response.status}: {(await response.text())[-200:]}"
            if after_s is not None:
                await response.read()
                return "completed"  # sooner than the client could leave
            await response.content.readany()
            response.close()
    except TimeoutError:
        pass
    return "dropped"


async def _metrics(session: aiohttp.ClientSession) -> dict[str, float]:
    async with session.get("/metrics", raise_for_status=True) as response:
        families = text_string_to_metric_families(await response.text())
    samples = [sample for family in families for sample in family.samples if not sample.labels]
    return {sample.name.removeprefix("dsv4jax_"): sample.value for sample in samples}


async def _metrics_once_idle(session: aiohttp.ClientSession) -> dict[str, float]:
    """Waits for the last requests to leave the engine, since they may be dropped ones whose step is still running."""
    deadline = time.monotonic() + _SETTLE_S
    while True:
        metrics = await _metrics(session)
        busy = metrics["requests_running"] or metrics["requests_waiting"] or metrics["cache_pages_held"]
        if not busy or time.monotonic() > deadline:
            return metrics
        await asyncio.sleep(0.1)


async def _soak(session: aiohttp.ClientSession) -> dict[str, Any]:
    rng = random.Random(_SEED.value)
    openings = ["".join(rng.choices(string.ascii_letters, k=280)) for _ in range(16)]
    todo = iter([(index, *_make_request(rng, openings)) for index in range(_REQUESTS.value)])
    outcomes: collections.Counter[str] = collections.Counter()
    resident_mib: list[float] = []  # after each tenth of the run

    async def client() -> None:
        for index, path, body in todo:
            try:
                if index % _DROP_EVERY.value:
                    outcome = await _finish(session, path, body)
                else:
                    outcome = await _drop(session, path, body, rng.choice([None, 10 ** rng.uniform(-3, 0)]))
            except (aiohttp.ClientError, TimeoutError) as error:
                outcome = f"{path}: {error!r}"
            outcomes[outcome] += 1
            done = outcomes.total()
            if done % (_REQUESTS.value // 10) == 0:
                resident_mib.append(round((await _metrics(session))["process_resident_memory_bytes"] / 2**20, 1))
                print(f"{done} requests, {resident_mib[-1]} MiB", flush=True)

    before = await _metrics(session)
    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(_CONCURRENCY.value)))
    wall_s = time.perf_counter() - start
    after = await _metrics_once_idle(session)
    counters = ("prompt_tokens", "prefix_cache_hit_tokens", "generation_tokens", "preemptions", "steps")
    return {
        "wall_s": round(wall_s, 1),
        "completed": outcomes.pop("completed", 0),
        "dropped": outcomes.pop("dropped", 0),
        "failed": outcomes.total(),
        "errors": dict(outcomes.most_common(10)),
        "compilations": int(after["compilations_after_warm_up_total"]),
        "pages_held": int(after["cache_pages_held"]),
        "sequences_left": int(after["requests_running"] + after["requests_waiting"]),
        "resident_mib": resident_mib,
        "memory_growth": round(max(resident_mib[1:]) / resident_mib[1] - 1, 4),
        **{name: int(after[f"{name}_total"] - before[f"{name}_total"]) for name in counters},
    }


async def _connect_and_soak() -> dict[str, Any]:
    key = os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        _URL.value,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=600),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as session:
        async with session.get("/health", raise_for_status=True):
            pass
        return await _soak(session)


def _problems(result: dict[str, Any]) -> list[str]:
    """Returns the reasons why the soak has failed."""
    checks = {
        "requests failed": result["failed"],
        "the server compiled after warm-up": result["compilations"],
        "pages or sequences were left behind": result["pages_held"] or result["sequences_left"],
        "the server's memory grew": result["memory_growth"] > _MAX_GROWTH.value,
        "nothing was preempted: start the server with a smaller --cache_tokens": not result["preemptions"],
    }
    return [problem for problem, found in checks.items() if found]


def main(argv: list[str]) -> int:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}")
    try:
        result = asyncio.run(_connect_and_soak())
    except aiohttp.ClientError as error:
        sys.exit(f"Error: cannot read the health or metrics of {_URL.value}: {error}")
    problems = _problems(result)
    command = shlex.join(["python", "bench/soak.py", *sys.argv[1:]])
    text = json.dumps({"command": command, "passed": not problems, "problems": problems, **result}, indent=1)
    print(text)
    if _OUTPUT.value:
        Path(_OUTPUT.value).write_text(text + "\n")
    return 1 if problems else 0


if __name__ == "__main__":
    app.run(main)
