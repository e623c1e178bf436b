"""What DeepSeek-V4 and V4.1 compute differently, although no field of their configs says so."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """One generation of the model. Code asks for the trait that it depends on, and not for the generation.

    Attributes:
        name: What messages call it.
        model_type: The `model_type` of its config.json.
        class_name: The entry in that file's `architectures`.
        shares_caches: Whether only some layers write compressed entries, for the layers above them to read. Such an
            entry pools its own group with no position embedding, and its indexer key is projected from it.
        normalizes_queries: Whether attention divides each head of the query by its RMS.
        delays_read: Whether a sub-layer reads the residual streams with the weights of the sub-layer before it. The
            head then has no hyper-connection of its own.
        narrow_cache: Whether a quantised cache has FP8 window keys, rotary channels included, and FP4 entries. The
            indexer then applies no Hadamard transform.
        drafts_from_inputs: Whether DSpark reads the streams that enter its target layers, or those that leave them.
        router_eps: What the router adds to the sum of the chosen experts' scores, before it divides by that.
        fp8_block: The side of the square of FP8 weights that shares a scale in the release. As many FP8 activations
            share one.
        rounds_heads: Whether FP8 activations include the input of `wo_a`.
    """

    name: str
    model_type: str
    class_name: str
    shares_caches: bool
    normalizes_queries: bool
    delays_read: bool
    narrow_cache: bool
    drafts_from_inputs: bool
    router_eps: float
    fp8_block: int
    rounds_heads: bool


V4 = Architecture(
    name="DeepSeek-V4",
    model_type="deepseek_v4",
    class_name="DeepseekV4ForCausalLM",
    shares_caches=False,
    normalizes_queries=True,
    delays_read=False,
    narrow_cache=False,
    drafts_from_inputs=False,
    router_eps=0.0,
    fp8_block=128,
    rounds_heads=False,
)
V41 = Architecture(
    name="DeepSeek-V4.1",
    model_type="deepseek_v41",
    class_name="DeepseekV41ForCausalLM",
    shares_caches=True,
    normalizes_queries=False,
    delays_read=True,
    narrow_cache=True,
    drafts_from_inputs=True,
    router_eps=1e-20,
    fp8_block=32,
    rounds_heads=True,
)
ARCHITECTURES = {architecture.model_type: architecture for architecture in (V4, V41)}
