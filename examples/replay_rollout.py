"""Samples with the engine, and scores the samples again with the same experts, as a trainer for RL would."""

import jax
import numpy as np

import dsv4jax

model = dsv4jax.load("nano", dtype="float32", quantize_cache=False, backend="xla")
assert model.tokenizer is not None
engine = dsv4jax.Engine(model, max_batch_size=4, max_context=256, chunk_size=8, record_experts=True)
prompts = [model.tokenizer.encode(text).ids for text in ("Once upon a time", "2 + 2 =")]
rollouts = engine.generate(prompts, dsv4jax.SamplingParams(max_tokens=8, seed=0, logprobs=0))

# The model never processed a rollout's last token, so that token has no experts and is not fed back.
sequences = [prompt + rollout.token_ids[:-1] for prompt, rollout in zip(prompts, rollouts, strict=True)]
logits = model(sequences, experts=[rollout.experts for rollout in rollouts]).logits
logprobs = np.asarray(jax.nn.log_softmax(logits))

gap = 0.0
for row, (prompt, rollout) in enumerate(zip(prompts, rollouts, strict=True)):
    positions = len(prompt) - 1 + np.arange(len(rollout.token_ids))
    replayed = logprobs[row, positions, rollout.token_ids]
    gap = np.maximum(gap, np.abs(replayed - rollout.logprobs).max())
print(f"The replayed logprobs are within {gap:.1e} of the engine's")
