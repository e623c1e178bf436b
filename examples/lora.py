"""Teaches a sentence to LoRA adapters over frozen FP4 and FP8 weights, and serves the result. Needs optax."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import dsv4jax

PROMPT, ANSWER = "The password is", " swordfish."

# The head gets an adapter too, since nano has never written some of the answer's tokens.
model = dsv4jax.add_lora(dsv4jax.load("nano"), rank=8, targets=["attn.wq_b", "attn.wo_b", "ffn.shared_w2", "head"])
assert model.tokenizer is not None
prompt, answer = (model.tokenizer.encode(text).ids for text in (PROMPT, ANSWER))
engine = dsv4jax.Engine(model, max_batch_size=1, max_context=256, chunk_size=8)
greedy = dsv4jax.SamplingParams(max_tokens=len(answer), temperature=0)
print("Before:", repr(engine.generate([prompt], greedy)[0].text))

graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)  # type: ignore[misc]
optimizer = optax.adam(1e-2)


# The frozen weights are an argument: closed over, they would be compiled in as constants.
@jax.jit
def train_step(
    adapters: nnx.State, frozen: nnx.State, moments: optax.OptState
) -> tuple[nnx.State, optax.OptState, jax.Array]:
    def loss(adapters: nnx.State) -> jax.Array:
        logits = nnx.merge(graph, adapters, frozen)([prompt + answer[:-1]]).logits[0, len(prompt) - 1 :]
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.array(answer)).mean()

    value, grads = jax.value_and_grad(loss)(adapters)
    updates, moments = optimizer.update(grads, moments)
    return optax.apply_updates(adapters, updates), moments, value


# On the mesh from the start, as the step's results are, so that the step compiles once.
moments = jax.device_put(optimizer.init(adapters), jax.NamedSharding(model.setup.mesh, jax.P()))
for step in range(41):
    adapters, moments, value = train_step(adapters, frozen, moments)
    if step % 20 == 0:
        print(f"Step {step}: loss {value:.3f}")

engine.update_weights(nnx.merge(graph, adapters, frozen))
reply = engine.generate([prompt], greedy)[0].text
print("After:", repr(reply))
