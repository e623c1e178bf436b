"""Reads a model's streams and choices, and then changes one of the choices."""

import numpy as np

import dsv4jax

model = dsv4jax.load("nano")
assert model.tokenizer is not None
texts = ["Sequences of any lengths share a batch, and this one is long enough for the indexer to choose.", "Hello"]
tokens = [model.tokenizer.encode(text).ids for text in texts]
last = len(tokens[0]) - 1

out = model(tokens, return_streams=True, return_experts=True, return_selections=True)
streams, experts, selections = np.array(out.streams, np.float32), np.array(out.experts), np.array(out.selections)
print("RMS of the streams before each layer and after the last:", np.sqrt((streams[0, last] ** 2).mean((1, 2))))
print("Experts of the last token, by layer:", experts[0, last].tolist())
print("Groups of four tokens that it reads:", selections[0, last, 0].tolist())

experts[0, last, -1] = (experts[0, last, -1] + 1) % model.config.n_routed_experts
moved = np.abs(model(tokens, experts=experts, selections=selections).logits - out.logits)[0].max(-1)
print(f"Other experts in its last layer move its logits by {moved[last]:.3f}")
