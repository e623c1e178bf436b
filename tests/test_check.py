"""The checks of a node must pass what is right, and fail what is not."""

import types
from unittest import mock

import pytest

from dsv4jax import Result
from dsv4jax.check import answers, exchange, kernels
from dsv4jax.config import FLASH
from dsv4jax.parallel.mesh import make_mesh
from dsv4jax.parallel.topology import Topology
from pallas_kernels.backend import Backend, resolve


def passed(outcomes):
    return [outcome.passed for outcome in outcomes]


def test_the_exchange():
    assert passed(exchange.check(make_mesh("2x2", FLASH))) == [True] * 3


def test_parcels_that_stay_at_home_fail():
    with mock.patch.object(Topology, "all_to_all", lambda _, parcels: parcels):
        assert not next(exchange.check(make_mesh(2, FLASH))).passed


def test_what_cannot_be_checked_does_not_pass():
    assert passed([*kernels.check(Backend()), *exchange.check(make_mesh(1, FLASH))]) == [None, None]


def test_wrong_answers_fail():
    replies = [Result(text=text) for text in ("It is 734.", "41", "Paris", "Iron.", "gold")]
    engine = types.SimpleNamespace(tokenizer=object(), generate=lambda *_: replies)
    assert passed(answers.check(engine, 100, knows_facts=True)) == [True, False, True, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["pallas", "triton"])
def test_the_kernels(backend):
    assert all(passed(kernels.check(resolve(backend))))
