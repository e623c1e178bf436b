"""Both drafters against DeepSeek's reference program."""

import numpy as np

import dsv4jax
from tests.golden.case import relative_errors


def drafts(case, mesh):
    model = dsv4jax.load(case.folder, mesh, "float32", quantize_cache=False, backend="xla")
    return model(case.stored["tokens"][None], return_drafts=True)


def test_mtp(golden):
    out = drafts(case := golden("tiny-nvfp4"), 2)  # its drafter's experts are MXFP4
    assert relative_errors(out.draft_logits[0, :-1, 0], case.stored["mtp_logits"]).max() < 1e-4
    assert out.draft_confidence is None and not out.draft_logits[0, -1].any()


def test_dspark(golden):
    out = drafts(case := golden("tiny-dspark"), "2x4")
    assert case.errors(out.logits[0, :-1], quantized=False).max() < 1e-4
    positions = case.stored["draft_positions"]
    logits = np.asarray(out.draft_logits)[0, positions]
    assert relative_errors(logits, case.stored["draft_logits"]).max() < 1e-4
    np.testing.assert_array_equal(logits.argmax(-1), case.stored["draft_tokens"][:, 1:])
    assert relative_errors(out.draft_confidence[0, positions], case.stored["draft_confidence"]).max() < 1e-4
