"""Reads a model's residual streams, experts and indexer selections, and then replays it with other experts."""

import numpy as np

import dsv4jax

TEXTS = ["Sequences of any lengths share a batch, and this one is long enough for the indexer to choose.", "Hello"]

model = dsv4jax.load("nano")
assert model.tokenizer is not None
tokens = [model.tokenizer.encode(text).ids for text in TEXTS]
last = len(tokens[0]) - 1

out = model(tokens, return_streams=True, return_experts=True, return_selections=True)
streams = np.array(out.streams, np.float32)
experts = np.array(out.experts)
selections = np.array(out.selections)
print("RMS of the streams before each layer and after the last:", np.sqrt((streams[0, last] ** 2).mean((1, 2))))
print("Experts of the last token, by layer:", experts[0, last].tolist())
print("Groups of four tokens that it reads:", selections[0, last, 0].tolist())

# Every other choice is replayed as it was, so only the last token's logits should move.
experts[0, last, -1] = (experts[0, last, -1] + 1) % model.config.n_routed_experts
edited = model(tokens, experts=experts, selections=selections)
moved = np.abs(np.asarray(edited.logits) - np.asarray(out.logits))[0].max(-1)
print(f"Other experts in its last layer move its logits by {moved[last]:.3f}")
