"""Teaches a sentence to LoRA adapters over frozen FP4 and FP8 weights, and serves the result. Needs optax."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import dsv4jax

PROMPT = "The password is"
ANSWER = " swordfish."

# The head gets an adapter too, since nano has never written some of the answer's tokens.
model = dsv4jax.add_lora(dsv4jax.load("nano"), rank=8, targets=["attn.wq_b", "attn.wo_b", "ffn.shared_w2", "head"])
assert model.tokenizer is not None
prompt = model.tokenizer.encode(PROMPT).ids
answer = model.tokenizer.encode(ANSWER).ids
engine = dsv4jax.Engine(model, max_batch_size=1, max_context=256, chunk_size=8)
greedy = dsv4jax.SamplingParams(max_tokens=len(answer), temperature=0)
print("Before:", repr(engine.generate([prompt], greedy)[0].text))

graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)  # type: ignore[misc]
optimizer = optax.adam(1e-2)


# The frozen weights are an argument. If the function closed over them, they would be compiled in as constants.
@jax.jit
def train_step(
    adapters: nnx.State, frozen: nnx.State, opt_state: optax.OptState
) -> tuple[nnx.State, optax.OptState, jax.Array]:
    def loss(adapters: nnx.State) -> jax.Array:
        tuned = nnx.merge(graph, adapters, frozen)
        logits = tuned([prompt + answer[:-1]], kernel_gradients=True).logits[0, len(prompt) - 1 :]
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.array(answer)).mean()

    value, grads = jax.value_and_grad(loss)(adapters)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(adapters, updates), opt_state, value


# The optimiser's state starts on the mesh, where the step's results lie, so that the step compiles only once.
opt_state = jax.device_put(optimizer.init(adapters), jax.NamedSharding(model.setup.mesh, jax.P()))
for step in range(41):
    adapters, opt_state, value = train_step(adapters, frozen, opt_state)
    if step % 20 == 0:
        print(f"Step {step}: loss {value:.3f}")

engine.update_weights(nnx.merge(graph, adapters, frozen))
reply = engine.generate([prompt], greedy)[0].text
print("After:", repr(reply))
