"""The `wide` golden case over HTTP, from eight ranks that share one GPU, with the Pallas kernels and real NCCL."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bench import ranks

TOP = 20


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


def measure(client, case):
    tokens = case.tokens.tolist()
    positions = case.stored["positions"][5::16].tolist()
    with ThreadPoolExecutor(32) as pool:
        # Eight prompts of different lengths, so that every DP rank owns one.
        prefills = list(pool.map(lambda cut: prefill(client, tokens[: len(tokens) - 37 * cut]), range(8)))
        decodes = dict(zip(positions, pool.map(lambda p: decode(client, tokens, p), positions), strict=True))
    return [errors(case, top) for top in prefills], errors(case, decodes)


@pytest.mark.gpu
@pytest.mark.xdist_group("eight ranks")
@pytest.mark.parametrize(
    ("mesh", "exchange"),
    [
        *((mesh, "all_to_all") for mesh in ("8x1", "2x4", "1x8")),
        *((mesh, exchange) for mesh in ("8x1", "2x4") for exchange in ("all_gather", "ring")),
    ],
)
def test_wide(golden, mesh, exchange, tmp_path):
    case = golden("wide")
    flags = [f"--model={case.folder}", f"--mesh={mesh}", "--backend=pallas", "--compilation_cache_dir="]
    flags += ["--max_context=4096", "--cache_tokens=65536", "--max_batch_size=16", "--chunk_size=1024"]
    flags += [f"--exchange={exchange}"]
    with ranks.serving(8, [*flags, "--token_buckets=16"], tmp_path) as client:
        prefills, decodes = measure(client, case)
    print(f"{mesh}: prefill medians {[round(np.median(e), 4) for e in prefills]}, decode {np.median(decodes):.4f}")
    for found in (*prefills, decodes):
        assert len(found) >= 32 and np.isfinite(found).all()
        assert np.median(found) <= 1.5 * case.drift


@pytest.mark.xdist_group("eight ranks")
@pytest.mark.parametrize(
    ("name", "mesh", "backend"),
    [
        pytest.param("wide", "8x1", "pallas", marks=pytest.mark.gpu),
        pytest.param("wide", "2x4", "pallas", marks=pytest.mark.gpu),
        pytest.param("tiny", "2x1", "xla", marks=pytest.mark.extra),  # the same on CPUs, as two hosts
    ],
)
def test_context_parallel(golden, name, mesh, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    case = golden(name)
    tokens = case.tokens.tolist()
    dp_size, tp_size = map(int, mesh.split("x"))
    flags = [f"--model={case.folder}", f"--mesh={mesh}", f"--backend={backend}", "--compilation_cache_dir="]
    flags += ["--max_context=4096", "--cache_tokens=65536", "--max_batch_size=16", "--draft_tokens=0"]
    flags += ["--context_parallel", "--chunk_size=144", "--token_buckets=16"]
    with ranks.serving(dp_size * tp_size, flags, tmp_path) as client:
        alone = errors(case, prefill(client, tokens))
        steps = client.counter("dsv4jax_steps_total")
        # One at a time, these resume from the pages and window blocks that other ranks computed.
        positions = case.stored["positions"]
        positions = positions[len(positions) // 2 :: 21 if backend == "xla" else 4].tolist()
        resumed = errors(case, {position: decode(client, tokens, position) for position in positions})
        with ThreadPoolExecutor(2) as pool:
            together = [errors(case, top) for top in pool.map(prefill, [client] * 2, [tokens[:-300], tokens[:-37]])]
    assert steps <= len(tokens) // (128 * dp_size) + 1, "the prompt was not split"
    print(f"{mesh}: median alone {np.median(alone):.4f}, resumed {np.median(resumed):.4f}")
    for found in (alone, resumed, *together):
        assert len(found) >= 12 and np.isfinite(found).all()
        assert np.median(found) <= 1.5 * case.drift
