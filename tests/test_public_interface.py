"""All that the first release made public still works. docs/reference/api.md states the promise."""

import contextlib
import dataclasses
import functools
import inspect
import pkgutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import dsv4jax
from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.config import FLASH
from tests.server.harness import MODEL, Served
from tests.support import in_process
from tests.support.small import SMALL_NANO

RELEASED = tomllib.loads((Path(__file__).parent / "released/interface.toml").read_text("utf-8"))


def parameters(function):
    """A signature as it is written, without annotations: `["a", "b=1", "*", "c=None"]`."""
    written = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in written):
            written.append("*")
        text = str(parameter.replace(annotation=parameter.empty))
        written.append(f"{text}/" if parameter.kind is parameter.POSITIONAL_ONLY else text)
    return written


def breaks(released, current):
    """Why some call that fits the `released` parameters would not mean the same with the `current` ones."""
    positional = released[: released.index("*")] if "*" in released else released
    problems = []
    if current[: len(positional)] != positional:
        problems.append(f"the parameters must begin with {positional}")
    problems += [f"{text} is gone or has changed" for text in released if text != "*" and text not in current]
    added = [text for text in current if text not in released and not text.startswith("*")]
    problems += [f"{text} is new and has no default" for text in added if "=" not in text]
    return problems


def flag_defaults():
    """The default of each flag that is defined now, with the repository's root written as a dot."""
    found = {}
    for flags in in_process.project_flags().values():
        for flag in flags:
            found[flag.name] = repr(flag.default).replace(str(Path(dsv4jax.__file__).parents[1]), ".")
    return found


@pytest.mark.parametrize(
    ("current", "compatible"),
    [
        ("a b=1 * c=2", True),
        ("a b=1 d=0 * e=0 c=2", True),
        ("a b=1 c=2", True),
        ("a d=0 b=1 * c=2", False),
        ("a * b=1 c=2", False),
        ("a/ b=1 * c=2", False),
        ("x b=1 * c=2", False),
        ("a b=1 * c=3", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_what_counts_as_a_compatible_signature(current, compatible):
    assert (not breaks(["a", "b=1", "*", "c=2"], current.split())) == compatible


def test_names_import_from_where_they_did():
    for module, names in RELEASED["exports"].items():
        assert set(names) <= set(pkgutil.resolve_name(module).__all__), module
    for name in RELEASED["names"]:
        pkgutil.resolve_name(name)


def test_signatures():
    problems = {}
    for name, released in RELEASED["signatures"].items():
        problems[name] = breaks(released, parameters(pkgutil.resolve_name(name)))
    assert {name: found for name, found in problems.items() if found} == {}


def test_the_fields_of_what_is_returned():
    for name, released in RELEASED["fields"].items():
        kind = pkgutil.resolve_name(name)
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
        assert set(released) <= set(fields), name


def test_exceptions_are_caught_as_they_were():
    for name, base in RELEASED["exceptions"].items():
        assert issubclass(pkgutil.resolve_name(name), pkgutil.resolve_name(base)), name


def test_weight_paths():
    mtp = {"num_nextn_predict_layers": 1}
    dspark = {"dspark_block_size": 5, "dspark_noise_token_id": 0, "dspark_markov_rank": 256}
    dspark |= {"dspark_target_layer_ids": [40, 41, 42]}
    paths = {spec.path for fields in (mtp, mtp | dspark) for spec in weight_specs(FLASH.override(fields))}
    assert set(RELEASED["weight_paths"]) <= paths


def test_a_models_attributes():
    model = dsv4jax.add_lora(dsv4jax.load("nano", random_weights=True, config_overrides=SMALL_NANO), 2)
    assert isinstance(model.config, dsv4jax.Config) and model.tokenizer.encode("Hi").ids
    assert model.setup.mesh.size == 1
    assert model.attn.wq_b.lora_a.shape[-2] == model.attn.wq_b.lora_b.shape[-1] == 2
    for spec in weight_specs(model.config):
        functools.reduce(_child, spec.path.split("."), model)


def _child(module, name):
    return module[name] if name.isdecimal() else getattr(module, name)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_has_its_flags_and_their_defaults(command, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    released = {}
    for group in RELEASED["commands"][command]:
        released |= RELEASED["flags"][group]
    with in_process.imported(command) as module:
        assert callable(module.main) and 'if __name__ == "__main__":' in inspect.getsource(module)
        current = flag_defaults()
    assert {name: current.get(name, "no such flag") for name in released} == released


def test_routes_and_metrics():
    with contextlib.closing(Served()) as served:
        served.metrics.watch_devices(lambda: np.ones((1, 1)))
        served.say("Hello")
        # An empty body is a bad request on a route that exists, where an unknown route gives 404.
        posted = {path: served.fetch(path, {})[0] for path in RELEASED["routes"]["post"]}
        fetched = {path: served.fetch(path.format(name=MODEL))[0] for path in RELEASED["routes"]["get"]}
        served.fetch("/v1/completions", {"prompt": "Hi"})
        families = list(text_string_to_metric_families(served.fetch("/metrics")[1]))
    assert posted == dict.fromkeys(posted, 400)
    assert fetched == dict.fromkeys(fetched, 200)
    metrics = {family.name: [family.type, *sorted(family.samples[0].labels)] for family in families if family.samples}
    assert {name: metrics.get(name) for name in RELEASED["metrics"]} == RELEASED["metrics"]
