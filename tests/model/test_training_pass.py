"""nano's training recipe has an attention and an MoE of its own, which must compute what the library's do."""

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints.forward import Tokens, both_passes
from tests.golden.case import relative_errors
from tests.support.dense import dense_model


def test_the_training_pass_gives_the_librarys_logits_drafts_and_experts():
    model = dense_model()
    ids = np.random.default_rng(0).integers(128, size=(1, 256), dtype=np.int32)

    @jax.jit
    def training_pass(model):
        tokens = Tokens(ids, jnp.arange(256)[None], sources=jnp.full_like(ids, -1), select=jnp.array(True))
        main, mtp = both_passes(model, tokens, jnp.float32)
        return model.logits(main.residual.branch), model.logits(mtp.residual.branch), main.expert_load

    logits, draft_logits, expert_load = map(np.asarray, training_pass(model))
    expected = jax.tree.map(lambda x: np.asarray(x)[0], model(ids, return_experts=True, return_drafts=True))
    assert relative_errors(logits, expected.logits).max() < 1e-4
    assert relative_errors(draft_logits[:-1], expected.draft_logits[:-1, 0]).max() < 1e-4
    np.testing.assert_array_equal(expert_load, (expected.experts[..., None] == np.arange(4)).mean((0, 2)))
