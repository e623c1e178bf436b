"""The wide golden cases over HTTP, from eight ranks that share one GPU, with the Pallas kernels and real NCCL.

The ranks take turns on the GPU, so a step takes up to a second whatever it holds. The requests share steps.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bench import ranks
from dsv4jax.config.units import PAGE_TOKENS

TOP = 20
SLICE = 256
# From 1,024 tokens a rank the exchange leaves out zeros, and past 1,088 the experts take several passes.
FP8_SLICE = 5 * SLICE
FP8_DRIFT = {"wide": 0.052, "v41-wide": 0.021}  # on XLA, which rounds as DeepSeek's program does
PROBES_ON_ONE_RANK = 5  # more at once would go to idle ranks, which have no prefix to resume from


def errors(case, top_logprobs):
    """The golden tests' relative error at each stored position, estimated from the likeliest tokens."""
    found = []
    for position, logits in zip(case.stored["positions"], case.stored["logits_quantized_cache"], strict=True):
        if position in top_logprobs:
            ids, got = zip(*top_logprobs[position].items(), strict=True)
            expected = logits - np.logaddexp.reduce(logits)
            found.append(np.sqrt(np.mean((got - expected[list(ids)]) ** 2) / np.mean(logits**2)))
    return np.array(found)


def prefill(client, tokens):
    reply = client.post("/v1/completions", {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": TOP})
    entries = reply["choices"][0]["prompt_logprobs"][1:]
    return {i: {int(token): x["logprob"] for token, x in entry.items()} for i, entry in enumerate(entries)}


def decode(client, tokens, position):
    """A bias makes the first sampled token the golden one, so that the next step decodes at `position`."""
    body = {"prompt": tokens[:position], "max_tokens": 2, "logit_bias": {tokens[position]: 100}, "ignore_eos": True}
    reply = client.post("/v1/completions", body | {"logprobs": TOP, "return_tokens_as_token_ids": True})
    top = reply["choices"][0]["logprobs"]["top_logprobs"][1]
    return {int(token.removeprefix("token_id:")): logprob for token, logprob in top.items()}


def probe(client, case, positions, at_once):
    tokens = case.tokens.tolist()
    with ThreadPoolExecutor(at_once) as pool:
        tops = pool.map(lambda position: decode(client, tokens, position), positions)
        return errors(case, dict(zip(positions, tops, strict=True)))


def on_a_gpu(mesh, exchange, fp8=False, name="wide"):
    label = f"{name.removesuffix('wide')}{mesh}-{'fp8' if fp8 else exchange}"
    return pytest.param(name, "pallas", mesh, exchange, fp8, marks=pytest.mark.gpu, id=label)


@pytest.mark.xdist_group("eight ranks")
@pytest.mark.parametrize(
    ("name", "backend", "mesh", "exchange", "fp8"),
    [
        *(on_a_gpu(mesh, "all_gather") for mesh in ("8x1", "2x4", "1x8")),
        *(on_a_gpu(mesh, "ring") for mesh in ("8x1", "2x4")),
        *(on_a_gpu(mesh, "all_gather", fp8=True) for mesh in ("8x1", "2x4")),
        *(on_a_gpu(mesh, "all_gather", name="v41-wide") for mesh in ("8x1", "2x4")),
        on_a_gpu("8x1", "all_gather", fp8=True, name="v41-wide"),
        pytest.param("tiny", "xla", "2x1", "all_gather", False, marks=pytest.mark.extra, id="two-cpu-hosts"),
    ],
)
def test_wide(golden, name, backend, mesh, exchange, fp8, tmp_path, monkeypatch):
    """On the Hopper kernels the server's default is FP8, so the size of a step decides whether it rounds."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    case = golden(name)
    tokens = case.tokens.tolist()
    dp_size, tp_size = map(int, mesh.split("x"))
    # These leave little to prefill after a prefix hit, and their windows lie mostly in the blocks that were cached.
    positions = [p for p in case.stored["positions"].tolist() if p > PAGE_TOKENS and 1 < p % PAGE_TOKENS < 36]
    early = positions[:: min(3, len(positions) // 12)]
    flags = [f"--model={case.folder}", f"--mesh={mesh}", f"--backend={backend}", f"--exchange={exchange}"]
    flags += ["--max_context=4096", "--cache_tokens=65536", f"--max_batch_size={16 * dp_size}", "--draft_tokens=0"]
    flags += [f"--chunk_size={(FP8_SLICE if fp8 else SLICE) + 16}", "--token_buckets=16", "--compilation_cache_dir="]
    found = {}
    with ranks.serving(dp_size * tp_size, flags, tmp_path) as client:
        found["alone"] = errors(case, prefill(client, tokens))
        assert client.counter("dsv4jax_steps_total") <= len(tokens) // (SLICE * dp_size) + 1, "the prompt was not split"

        # These resume from the pages and window blocks that the other ranks computed.
        found["resumed"] = probe(client, case, early, PROBES_ON_ONE_RANK)
        cached_tokens = sum(position // PAGE_TOKENS * PAGE_TOKENS for position in early)
        assert client.counter("dsv4jax_prefix_cache_hit_tokens_total") == cached_tokens

        # Every DP rank owns one of these prompts, and helps with the others once its own has ended.
        prompts = [tokens[: len(tokens) * (16 - cut) // 17] for cut in range(max(dp_size, 2))]
        with ThreadPoolExecutor(len(prompts)) as pool:
            for prompt, top in zip(prompts, pool.map(lambda prompt: prefill(client, prompt), prompts), strict=True):
                found[f"{len(prompt)} tokens"] = errors(case, top)
        found["every rank"] = probe(client, case, sorted(set(positions) - set(early)), len(positions))
        steps = client.counter("dsv4jax_steps_total")
    medians = {phase: round(float(np.median(each)), 4) for phase, each in found.items()}
    limit = 1.5 * (FP8_DRIFT[name] if fp8 else case.drift)
    print(f"{mesh}, {exchange}: {steps} steps; medians {medians}; at most {limit:.4f}")
    assert not fp8 or medians["alone"] > 1.5 * case.drift, "nothing was rounded"
    for phase, each in found.items():
        assert len(each) >= 12 and np.isfinite(each).all(), phase
        assert np.median(each) <= limit, phase
