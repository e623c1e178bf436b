"""Decides how many requests, pages and window blocks each DP rank holds."""

import dataclasses
import functools
import os
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from dsv4jax.cache.cache import Capacity
from dsv4jax.config import Config
from dsv4jax.config.units import MAX_DRAFT_TOKENS, PAGE_TOKENS, WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.engine import buckets
from dsv4jax.engine.contract import (
    BLOCKS_PER_LAUNCH,
    DRAFT_ROWS,
    GUEST_SLOTS,
    MAX_STAGED,
    MAX_UNFETCHED,
    Limits,
    min_window_blocks,
    pages_for,
)
from dsv4jax.engine.device.state import State
from dsv4jax.model.context import ModelContext
from dsv4jax.parallel import hosts
from dsv4jax.parallel.mesh import EXPERT

PAGES_PER_SPARE_BLOCK = 16  # the prefix cache can resume only where it has kept a window block
MEMORY_SHARE = 0.92  # the share of a GPU's memory that the commands give to JAX
# Memory that the allocator counts as free, but that loading may have left in holes too small for a pool or a step.
HEAP_MARGIN = 2**30

GPU_CHUNK = 4096
_GPU_SLOTS = 128
_CPU_CHUNK = 256
_CPU_SLOTS = 8
_CPU_CONTEXT = 8192
_CPU_PAGE_BYTES = 2**27  # unless one request needs more

_INDEXER_SCORE_BYTES = 2**29  # the indexer's kernel scores a longer chunk in parts
_ENGRAM_STREAM_COPIES = 5  # XLA's figures for V4.1 exceed V4's terms by about three copies of the streams
_LOGIT_COPIES = 4  # in the sampler
_SMALL_TEMPORARIES = 1.12  # allows for those that are not counted, and for gaps between buffers


def plan_limits(
    setup: ModelContext,
    max_batch_size: int | None,
    max_context: int | None,
    chunk_size: int | None,
    cache_tokens: int | None,
    draft_tokens: int = 0,
    free_bytes: int | None = None,
    token_buckets: Sequence[int] | None = None,
    context_parallel: bool | None = None,
    prefill_skipping: bool = False,
    moves_cache: bool = False,
    record_selections: bool = False,
    adapter_places: int = 0,
) -> Limits:
    """Returns an engine's sizes, with a default for each that is None. On a GPU, the pages take the free memory.

    Args:
        setup: The model's context.
        max_batch_size: How many requests run at once, over all DP ranks.
        max_context: The most tokens of one request.
        chunk_size: The most tokens that a rank takes in one step.
        cache_tokens: How many tokens a rank's pages hold.
        draft_tokens: The most draft tokens that a step verifies for one request.
        free_bytes: If given, plans for a GPU with this much free memory, whatever the mesh holds.
        token_buckets: The sizes that steps are padded to, beside the chunk size.
        context_parallel: Whether a prompt may be split over the DP ranks, if there are several.
        prefill_skipping: Whether the early part of a long prompt skips the model's upper layers, if it has any.
        moves_cache: Whether blocks of the KV cache move to the host and back.
        record_selections: Whether a step that reports its experts has room for its selections too.
        adapter_places: How many named adapters there is room for.
    """
    config = setup.config
    _check_draft_tokens(config, draft_tokens)
    _check_positive(
        max_batch_size=max_batch_size, max_context=max_context, chunk_size=chunk_size, cache_tokens=cache_tokens
    )
    positions = config.max_position_embeddings
    if max_context is not None and max_context > positions:
        raise ValueError(f"max_context {max_context} exceeds the model's {positions} positions")

    dp_size = setup.mesh.shape[EXPERT]
    free_bytes = free_bytes or _free_gpu_bytes(setup.mesh)
    on_gpu = free_bytes is not None
    default_slots = _GPU_SLOTS if on_gpu else _CPU_SLOTS
    slots = cdiv(max_batch_size, dp_size) if max_batch_size else default_slots
    chunk = chunk_size or (GPU_CHUNK if on_gpu else _CPU_CHUNK)
    context = max_context or (positions if on_gpu else min(positions, _CPU_CONTEXT))
    window = config.sliding_window + bool(draft_tokens)  # a drafter starts from the token before
    for size in token_buckets or ():
        if type(size) is not int or not 1 <= size <= chunk:
            raise ValueError(
                f"each of token_buckets must be an integer from 1 to the chunk size, {chunk}, not {size!r}"
            )
    chosen = sorted(set(token_buckets or ()))
    split_buckets = []
    if _resolve_context_parallel(context_parallel, config, chunk) and dp_size > 1:
        split_buckets = buckets.context_parallel_buckets(chunk, on_gpu, chosen, slots=slots)
    all_slots = slots + (GUEST_SLOTS if split_buckets else 0)

    def window_blocks(pages: int) -> int:
        spare = max(slots, 16) + pages // PAGES_PER_SPARE_BLOCK
        return min_window_blocks(slots, chunk, window) + spare

    def state_bytes(pages: int) -> int:
        capacity = Capacity(slots=all_slots, pages=pages, window_blocks=window_blocks(pages), max_context=context)
        state = jax.eval_shape(functools.partial(State.zeros, setup, capacity, chunk, drafting=draft_tokens > 0))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))

    # This includes the page's share of a spare window block.
    page_bytes = (state_bytes(2 * PAGES_PER_SPARE_BLOCK) - state_bytes(PAGES_PER_SPARE_BLOCK)) / PAGES_PER_SPARE_BLOCK
    if free_bytes is None:
        pages_that_fit = max(int(_CPU_PAGE_BYTES / page_bytes), pages_for(context))
    else:
        reserved = state_bytes(0) + HEAP_MARGIN + scratch_bytes(setup, slots=slots, chunk=chunk, context=context)
        if moves_cache:  # The writes that have been launched keep their inputs until the step before them has ended.
            reserved += int((MAX_UNFETCHED + 2 * MAX_STAGED) * BLOCKS_PER_LAUNCH["pages"] * page_bytes)
        pages_that_fit = _round_down_coarsely(int((free_bytes - reserved) / page_bytes))
        if pages_that_fit < pages_for(cache_tokens or 1):
            raise ValueError(
                f"a device has {free_bytes / 1e9:.1f} GB free and needs {reserved / 1e9:.1f} before any page, which "
                f"leaves room for {max(pages_that_fit, 0) * PAGE_TOKENS} tokens: lower cache_tokens, max_batch_size "
                "or chunk_size"
            )

    pages = pages_for(cache_tokens) if cache_tokens else min(pages_that_fit, (slots + 1) * pages_for(context))
    if max_context is None:
        context = min(context, pages * PAGE_TOKENS)
    elif pages < pages_for(context):
        raise ValueError(f"max_context {context} exceeds the {pages * PAGE_TOKENS} tokens that a device's cache holds")
    limits = Limits(
        dp_size=dp_size,
        slots=slots,
        pages=pages,
        window_blocks=window_blocks(pages),
        chunk_size=chunk,
        max_context=context,
        window=window,
        vocab_size=config.vocab_size,
        draft_tokens=draft_tokens,
        token_buckets=tuple(buckets.token_buckets(chunk, on_gpu, chosen)),
        context_parallel_buckets=tuple(split_buckets),
        moves_cache=moves_cache,
        record_selections=record_selections,
        adapter_places=adapter_places,
    )
    if not prefill_skipping or limits.rows >= chunk:  # The upper layers would have room for the whole chunk anyway.
        return limits
    return dataclasses.replace(limits, upper_reach=len(config.upper_layers) * (config.sliding_window - 1))


def scratch_bytes(setup: ModelContext, slots: int, chunk: int, context: int) -> int:
    """Returns the memory that steps need beside the state: their temporaries, and what one program hands to the next.

    Args:
        setup: The model's context.
        slots: The requests on one DP rank.
        chunk: The most tokens in a rank's step.
        context: The most tokens of one request.
    """
    config = setup.config
    rows = max(slots, DRAFT_ROWS) if config.drafter else slots
    # Every bucket keeps its own, and the smaller buckets together take about as much as the largest.
    logits = 2 * rows * config.vocab_size * 4
    features = 4 * chunk * config.hc_mult * config.hidden_size * setup.dtype.itemsize if config.drafter else 0
    return logits + features + temporary_bytes(setup, slots=rows, chunk=chunk, context=context)


def temporary_bytes(setup: ModelContext, *, slots: int, chunk: int, context: int) -> int:
    """Returns an upper estimate of the largest program's temporaries. The arguments are those of `scratch_bytes`.

    XLA's own figure would need the pool's size first. `bench.compile_node` fails if that figure exceeds this one.
    """
    config = setup.config
    topology = setup.topology
    hidden = config.hidden_size
    itemsize = setup.dtype.itemsize
    groups = config.cache_groups.values()

    # These live throughout a layer: the residual streams before and after it, and the rows that dense attention reads.
    streams = (_ENGRAM_STREAM_COPIES if config.engram else 2) * chunk * config.hc_mult * hidden * itemsize
    entry_indices = chunk * sum(context // group.ratio for group in groups if not group.has_index_keys) * 4

    # XLA gives the same memory to attention, the experts and the sampler in turn.
    queries = 2 * config.num_attention_heads * config.head_dim // topology.tp_size
    index_queries = 3 * config.index_n_heads * config.index_head_dim
    candidates = max((context // group.ratio for group in groups if group.has_index_keys), default=0)
    scores = min(chunk * candidates * 4, _INDEXER_SCORE_BYTES) * 17 // 16  # with a maximum for each 16
    attention = chunk * (queries + index_queries) * itemsize + scores

    received = chunk * topology.dp_size
    choices = received * config.num_experts_per_tok
    passes = setup.dispatcher.passes(topology, choices)
    # With several passes, the rows that have arrived outlive the first, beside its outputs.
    exchanged = received * hidden * (2 if passes > 1 else 1)
    experts = (choices // passes * (hidden + config.moe_intermediate_size) + exchanged) * itemsize
    if topology.tp_size > 1:
        experts += chunk * hidden * 4  # the all-reduce adds in float32

    sampling = _LOGIT_COPIES * slots * config.vocab_size * 4
    if setup.backend.name == "xla":  # it gathers the keys of every token, and expands a layer's experts
        expanded_experts = 12 * topology.expert_slots * hidden * config.moe_intermediate_size
        return 6 * (streams + entry_indices + attention + experts) + sampling + expanded_experts
    return int(_SMALL_TEMPORARIES * (streams + entry_indices + max(attention, experts, sampling)))


def _check_draft_tokens(config: Config, draft_tokens: int) -> None:
    if type(draft_tokens) is not int or draft_tokens < 0:
        raise ValueError(f"draft_tokens must be an integer from 0, not {draft_tokens!r}")
    if draft_tokens and not config.drafter:
        raise ValueError(f"draft_tokens is {draft_tokens}, but the model has no drafter")
    most = config.dspark_block_size or MAX_DRAFT_TOKENS
    if draft_tokens > most:
        raise ValueError(f"draft_tokens is {draft_tokens}, and this drafter makes at most {most}")


def _resolve_context_parallel(asked: bool | None, config: Config, chunk: int) -> bool:
    """Returns whether prompts are to be split. A slice is whole window blocks, which not every engine can take."""
    if asked is not None and type(asked) is not bool:
        raise ValueError(f"context_parallel must be True, False or None, not {asked!r}")
    obstacle = None
    if chunk < WINDOW_BLOCK_TOKENS:
        obstacle = f"a chunk_size of at least {WINDOW_BLOCK_TOKENS}, not {chunk}"
    elif max(config.ratios) > WINDOW_BLOCK_TOKENS:
        obstacle = f"compress_ratios of at most {WINDOW_BLOCK_TOKENS}, not {max(config.ratios)}"
    if asked and obstacle:
        raise ValueError(f"context_parallel needs {obstacle}")
    return not obstacle if asked is None else asked


def _check_positive(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"{name} must be a positive integer, not {size!r}")


def _round_down_coarsely(pages: int) -> int:
    """Keeps six significant bits, so that a few free bytes more or less do not change the programs' shapes."""
    return pages - pages % 2 ** max(pages.bit_length() - 6, 0)


def _free_gpu_bytes(mesh: Mesh) -> int | None:
    """Returns the least free memory of any GPU in the mesh, or None on a CPU."""
    if mesh.devices.flat[0].platform != "gpu":
        return None
    memory = [device.memory_stats() for device in mesh.local_devices]
    if None in memory:
        raise ValueError(
            "the engine sizes itself by JAX's own GPU allocator: unset XLA_PYTHON_CLIENT_ALLOCATOR=platform"
        )
    # From JAX 0.12, an allocator that was given no share may grow over the whole GPU. NCCL and CUDA graphs need room.
    has_share = any(map(os.environ.get, ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")))
    share = 1 if has_share or jax.__version_info__ < (0, 12) else MEMORY_SHARE
    free = min(int(share * stats["bytes_limit"]) - stats["bytes_in_use"] for stats in memory)
    return min(map(int, hosts.gather(str(free)))) if mesh.is_multi_process else free
