"""Runs the project's commands inside the test process, which saves starting Python and importing JAX for each.

absl's flags are global, and several commands define the same names. A command is therefore imported afresh each time,
with the project's other flags out of the way. `flagsaver` alone would not do: it leaves existing flags in place, and it
deletes those of any library that the command is the first to import.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from unittest import mock

import jax
from absl.flags import FLAGS

_PACKAGES = ("dsv4jax.", "bench.", "checkpoints.")


def project_flags():
    """Maps each of the project's modules that has defined flags to those flags."""
    by_module = FLAGS.flags_by_module_dict()
    return {name: list(flags) for name, flags in by_module.items() if flags and name.startswith(_PACKAGES)}


def _unload():
    """Removes the project's flags, the modules that define them and the shared ones that read them. Returns them."""
    shared = {name: [] for name in sys.modules if name.startswith("dsv4jax.cli.")}
    removed = []
    for name, flags in (shared | project_flags()).items():
        for flag in flags:
            delattr(FLAGS, flag.name)
        package, _, child = name.rpartition(".")
        vars(sys.modules[package]).pop(child, None)
        removed.append((name, sys.modules.pop(name, None), flags))
    return removed


def _reload(removed):
    for name, module, flags in removed:
        for flag in flags:
            FLAGS[flag.name] = flag
            FLAGS.register_flag_by_module(name, flag)
        if module is not None:
            package, _, child = name.rpartition(".")
            sys.modules[name] = module
            setattr(sys.modules[package], child, module)


@contextlib.contextmanager
def imported(command):
    """Yields the module that `python -m <command>` runs, with its flags defined and at their defaults."""
    is_package = importlib.util.find_spec(command).submodule_search_locations is not None
    name = f"{command}.__main__" if is_package else command
    removed = _unload()
    try:
        sys.modules.pop(name, None)
        yield importlib.import_module(name)
    finally:
        _unload()
        _reload(removed)


def call(module, *arguments):
    """Runs a command that `imported` gave, and returns its exit status. The process keeps its own JAX settings."""
    update = jax.config.update

    def update_other_settings(name, value):
        if name != "jax_num_cpu_devices" and "cache" not in name:
            update(name, value)

    with mock.patch.object(jax.config, "update", update_other_settings), mock.patch.dict(os.environ):
        return module.main(FLAGS([module.__name__, *map(str, arguments)]))


def run(command, *arguments):
    """Runs `python -m <command> <arguments>`, and returns its exit status."""
    with imported(command) as module:
        return call(module, *arguments)
