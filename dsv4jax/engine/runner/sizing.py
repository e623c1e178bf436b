"""How many requests, pages and window blocks each device holds."""

import functools

import jax
from jax.sharding import Mesh

from dsv4jax.cache.cache import Capacity
from dsv4jax.config.units import MAX_DRAFT_TOKENS, PAGE_TOKENS
from dsv4jax.engine.contract import Limits, min_window_blocks, pages_for
from dsv4jax.engine.device.step import State
from dsv4jax.model.parts import ModelContext
from dsv4jax.parallel import hosts
from dsv4jax.parallel.mesh import EXPERT

PAGES_PER_SPARE_BLOCK = 16  # the prefix cache can resume only where it has kept a window block
GPU_CHUNK = 4096
MEMORY_SHARE = 0.92  # of a GPU, that the commands give to JAX
_CPU_BYTES = 2**27  # for pages, unless one request needs more


def plan_limits(
    setup: ModelContext,
    max_batch_size: int | None,
    max_context: int | None,
    chunk_size: int | None,
    cache_tokens: int | None,
    draft_tokens: int = 0,
    free_bytes: int | None = None,
) -> Limits:
    """Fills in what the caller left open. On a GPU the pages take the memory that is left, or else `free_bytes`."""
    if type(draft_tokens) is not int or draft_tokens < 0:
        raise ValueError(f"draft_tokens must be an integer from 0, not {draft_tokens!r}")
    if draft_tokens and not setup.config.drafter:
        raise ValueError(f"draft_tokens is {draft_tokens}, but the model has no drafter")
    if draft_tokens > (most := setup.config.dspark_block_size or MAX_DRAFT_TOKENS):
        raise ValueError(f"draft_tokens is {draft_tokens}, and this drafter makes at most {most}")
    given = {
        "max_batch_size": max_batch_size, "max_context": max_context, "chunk_size": chunk_size,
        "cache_tokens": cache_tokens,
    }  # fmt: skip
    for name, value in given.items():
        if value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{name} must be a positive integer, not {value!r}")
    config, devices, free = setup.config, setup.mesh.shape[EXPERT], free_bytes or _free_gpu_bytes(setup.mesh)
    on_gpu = free is not None
    if max_context is not None and max_context > config.max_position_embeddings:
        raise ValueError(f"max_context {max_context} exceeds the model's {config.max_position_embeddings} positions")
    slots = -(-max_batch_size // devices) if max_batch_size else 128 if on_gpu else 8
    chunk = chunk_size or (GPU_CHUNK if on_gpu else 256)
    context = max_context or (config.max_position_embeddings if on_gpu else min(config.max_position_embeddings, 8192))
    window = config.sliding_window + bool(draft_tokens)  # a drafter starts from the token before

    def blocks(pages: int) -> int:
        return min_window_blocks(slots, chunk, window) + max(slots, 16) + pages // PAGES_PER_SPARE_BLOCK

    def size(pages: int) -> int:
        state = jax.eval_shape(
            functools.partial(
                State.zeros, setup, Capacity(slots, pages, blocks(pages), context), chunk, draft_tokens > 0
            )
        )
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))

    per_page = (size(2 * PAGES_PER_SPARE_BLOCK) - size(PAGES_PER_SPARE_BLOCK)) / PAGES_PER_SPARE_BLOCK
    if free is not None:
        reserved = size(0) + scratch_bytes(setup, slots, chunk, context)
        room = int((free - reserved) / per_page)
        room -= room % 2 ** max(room.bit_length() - 6, 0)  # so that a few bytes more or less do not mean new programs
        if room < pages_for(cache_tokens or 1):
            raise ValueError(
                f"a device has {free / 1e9:.1f} GB free and needs {reserved / 1e9:.1f} before any page, which leaves "
                f"room for {max(room, 0) * PAGE_TOKENS} tokens: lower cache_tokens, max_batch_size or chunk_size"
            )
    else:
        room = max(int(_CPU_BYTES / per_page), pages_for(context))
    pages = pages_for(cache_tokens) if cache_tokens else min(room, (slots + 1) * pages_for(context))
    if max_context is None:
        context = min(context, pages * PAGE_TOKENS)
    elif pages < pages_for(context):
        raise ValueError(f"max_context {context} exceeds the {pages * PAGE_TOKENS} tokens that a device's cache holds")
    return Limits(devices, slots, pages, blocks(pages), chunk, context, window, config.vocab_size, draft_tokens)


def scratch_bytes(setup: ModelContext, slots: int, chunk: int, context: int) -> int:
    """An upper estimate of the largest step's temporaries. The compiler's own figure needs the pool's size first."""
    c, arrivals = setup.config, chunk * setup.topology.dp_size
    experts = arrivals * (c.num_experts_per_tok * (2 * c.hidden_size + c.moe_intermediate_size) + 4 * c.hidden_size)
    attention = chunk * (3 * c.num_attention_heads * c.head_dim + 4 * c.hc_mult * c.hidden_size)
    features = chunk * 4 * c.hc_mult * c.hidden_size if c.drafter else 0  # of two steps in flight, and their copies
    activations = (experts + attention + features) * setup.dtype.itemsize
    # Logits of two steps in flight and the sampler's copies; entry indices; the indexer's scores.
    fixed = 32 * slots * c.vocab_size + chunk * context // 32 + min(chunk * context, 2**30)
    if setup.backend.name == "xla":  # it expands a layer's experts, and gathers keys for every token
        activations *= 4
        fixed += 12 * setup.topology.expert_slots * c.hidden_size * c.moe_intermediate_size
    return activations + fixed + 2**29


def _free_gpu_bytes(mesh: Mesh) -> int | None:
    if mesh.devices.flat[0].platform != "gpu":
        return None
    free = min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in (d.memory_stats() for d in mesh.local_devices))
    return min(map(int, hosts.gather(str(free)))) if mesh.is_multi_process else free
