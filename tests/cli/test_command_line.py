"""The `dsv4jax` command, vLLM's spellings of the flags, and the checks that come before the weights load."""

import importlib.util
import logging
import os
import re
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import pytest
from absl.flags import FLAGS

import dsv4jax
from dsv4jax import __main__ as entry
from dsv4jax import progress
from dsv4jax.checkpoint import encoder, hub
from dsv4jax.cli import arguments
from pallas_kernels.backend import H100, RTX_PRO_6000, Backend
from tests.support import in_process

ROOT = Path(__file__).parents[2]


@pytest.fixture
def parse(monkeypatch):
    """Parses a command line of `serve`, and returns the module of the shared flags."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with in_process.imported("dsv4jax.serve") as serve:

        def parse(line):
            FLAGS(["serve", *arguments.translate(line.split(), FLAGS).arguments])
            return serve.engine_flags

        parse.serve = serve
        yield parse


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--kv_peers=127.0.0.1", "--kv_peers needs --kv_role=decode"),
        ("--kv_role=decode --kv_port=1", "--kv_port needs --kv_role=prefill"),
        ("--kv_buffer_gb=1", "--kv_buffer_gb needs --kv_role"),
        ("--kv_role=decode --kv_peers=http://prefill", "'http://prefill' is not an IP address"),
        ("--kv_role=decode --kv_peers=127.0.0.1:0", "'127.0.0.1:0' is not an IP address"),
        ("--kv_role=decode --kv_peers=", "--kv_peers is empty"),
        ("--kv_role=decode --kv_timeout_s=nan", "--kv_timeout_s must be a finite number"),
        ("--kv_role=prefill --kv_host=0.0.0.0", "decode servers could not connect to it"),
        ("--kv_role=prefill --kv_host=localhost", "--kv_host and --kv_port must be an IP address"),
        ("--kv_role=prefill --noprefix_cache", "--kv_role does not work with --noprefix_cache"),
        ("--kv_role=prefill --hosts=2", "--kv_role does not work with --hosts"),
    ],
)
def test_a_transfer_that_cannot_work_is_refused_before_the_model_loads(parse, line, message):
    parse(line)
    with pytest.raises(ValueError, match=message):
        parse.serve.kv_transfer.check_flags(records=False)


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        entry.main(["--version"])
    assert capsys.readouterr().out == f"dsv4jax {dsv4jax.__version__}\n"
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == dsv4jax.__version__


def test_every_tool_is_a_subcommand(capsys):
    with pytest.raises(SystemExit, match="0"):
        entry.main(["--help"])
    listed = re.findall(r"(?m)^    (\w+) ", capsys.readouterr().out)
    assert listed == ["serve", "check", "convert", "diagnose", "offline", "plan", "quality"]
    assert all(importlib.util.find_spec(module) for module, _ in entry._COMMANDS.values())


def test_the_servers_help_lists_every_documented_flag_and_neither_it_nor_the_server_imports_jax():
    code = """
import sys, dsv4jax.__main__, dsv4jax.server.http
try:
    dsv4jax.__main__.main(["serve", "--help"])
finally:
    assert "jax" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    listed = set(re.findall(r"(?m)^  --(?:\[no\])?(\w+):", done.stdout))
    documented = set(re.findall(r"(?m)^\| `--(?:\[no\])?(\w+)`", (ROOT / "docs/reference/flags.md").read_text()))
    assert "mesh" in listed and listed == documented


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("org/name --max-model-len 32K", {"model": "org/name", "max_context": 32768}),
        ("--max-num-seqs=64 --port 0", {"max_batch_size": 64, "port": 0}),
        ("--tensor-parallel-size 8 --max-num-batched-tokens 2k", {"mesh": "1x8", "chunk_size": 2000}),
        ("-dp 2 -tp 4 --max-num-seqs 16", {"mesh": "2x4", "max_batch_size": 32}),
        ("--no-enable-prefix-caching --no-graph-collectives", {"prefix_cache": False, "graph_collectives": False}),
        ("--noquantize_cache --prefix_cache=false", {"quantize_cache": False, "prefix_cache": False}),
        ("--dtype auto --max-model-len -1 --load-format dummy", {"max_context": None, "random_weights": True}),
        ("m --api-key a b --served-model-name c d", {"api_key": ["a", "b"], "served_model_name": ["c", "d"]}),
        ("--api-key a-b=c m", {"api_key": ["a-b=c"], "model": "m"}),
        ('--allowed-origins ["https://a.example","*"]', {"allowed_origins": ["https://a.example", "*"]}),
        ("--trust-remote-code m --tool-call-parser deepseek_v4 --kv-cache-dtype fp8 --block-size 256", {"model": "m"}),
    ],
)
def test_spellings(parse, line, expected):
    parse(line)
    assert {name: FLAGS[name].value for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-model-length 9", "the nearest is --max-model-len"),
        ("--max_contxt=9", "the nearest is --max_context"),
        ("--tensor-paralel-size 8", "the nearest is --tensor-parallel-size"),
        ("--mesh 8 -tp 8", "either --mesh"),
        ("-tp zero", "-tp must be a positive integer"),
        ("--block-size 16", "--block-size is supported only as 256"),
        ("--speculative-config {}", "--draft_tokens"),
        ("one --model two", "unexpected argument 'one'"),
        ("--port", "--port needs a value"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_the_remedy(parse, line, message):
    with pytest.raises(ValueError, match=message):
        parse(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--api_key=", "key is empty"),
        ("--admin_key=", "admin key is empty"),
        ("--admin_key=a --api_key=b --api_key=a", "must differ"),
        ("--weights_dir=.", "needs an admin key"),
        ("--admin_key=a --weights_dir=missing", "'missing' is not a folder"),
        ("--enable_sleep_mode", "needs an admin key"),
        ("--lora_modules=folder", "takes name=folder"),
        ("nano --enable-lora --lora-modules a=one a=two", "'a' is already"),
        ("--lora_modules=nano=folder", "'nano' is already"),
        ("--lora_modules=a=one --adapter=two", "--adapter cannot be used with --lora_modules"),
        ("--max_loras=2", "needs from 1 to 2 --lora_modules"),
        ("--ssl_keyfile=key.pem", "needs --ssl_certfile"),
        ("--ssl_certfile=missing.pem", "missing.pem"),
        ("--save_placement=plan.json", "needs --rebalance_every_s"),
    ],
)
def test_the_servers_own_flags_are_checked_before_it_listens(parse, capsys, line, message):
    parse(line)
    assert parse.serve.main(["serve"]) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max_context 8193", "8193 exceeds the model's 8192"),
        ("--max_context 4096 --cache_tokens 1024", "4096 exceeds the 1024 tokens"),
        ("--draft_tokens 99", "draft_tokens is 99"),
        ("--mesh 3", "3 devices do not divide 16 experts"),
        ('--admission routing --config_overrides {"num_hash_layers":0}', "hash layers"),
        ("flash-4.1 --random_weights --chat_encoder 0731", "one of V4's, and the model is DeepSeek-V4.1"),
        ("--revision main", "needs a Hugging Face id"),
    ],
)
def test_what_the_config_shows_to_be_wrong_is_refused_before_loading(parse, monkeypatch, line, message):
    monkeypatch.setattr(dsv4jax, "load", lambda *args, **options: pytest.fail("it began to load"))
    engine_flags = parse(line)
    monkeypatch.setattr(engine_flags, "_configure_jax", lambda local_devices: None)
    with pytest.raises(ValueError, match=message):
        engine_flags.model_from_flags()


def test_a_branch_is_resolved_once_and_its_commit_goes_to_every_reader(parse, monkeypatch):
    engine_flags = parse("org/name --revision branch")
    config = engine_flags.metadata.read_config("nano")
    commits, seen = iter(["first", "second"]), []

    def reader(result):
        return lambda source, revision, **options: seen.append(revision) or result

    monkeypatch.setattr(hub, "resolve_revision", lambda source, revision: next(commits))
    monkeypatch.setattr("dsv4jax.checkpoint.metadata.read_config", reader(config))
    monkeypatch.setattr(encoder, "detect_encoder", reader("0731"))
    monkeypatch.setattr(dsv4jax, "load", reader(None))
    monkeypatch.setattr(engine_flags, "_configure_jax", lambda local_devices: None)
    engine_flags.model_from_flags()
    assert engine_flags.chat_encoder_from_flags() == "0731" and seen == ["first"] * 3
    assert parse("--chat_encoder first").chat_encoder_from_flags() == "first"


def test_hosts_at_different_commits_are_refused(parse, monkeypatch):
    engine_flags = parse("--mesh 8 --hosts 4 --host_index 0 --coordinator 127.0.0.1:1")
    monkeypatch.setattr(engine_flags, "_configure_jax", lambda local_devices: None)
    monkeypatch.setattr("jax.device_count", lambda: 8)
    monkeypatch.setattr("dsv4jax.parallel.hosts.connect", lambda *args, **options: None)
    monkeypatch.setattr("dsv4jax.parallel.hosts.gather", lambda commit: ["abc", "", "abc", "def"])
    with pytest.raises(ValueError, match="host 2 has abc, host 3 has def"):
        engine_flags.start_from_flags()


def test_progress_is_logged_while_nothing_advances_if_there_is_no_terminal(monkeypatch, caplog, capsys):
    caplog.set_level(logging.INFO, "dsv4jax.progress")
    monkeypatch.setattr(progress, "_LOG_EVERY_S", 0.01)
    with progress.progress_bar("Compiling", 4, show=True) as advance:
        advance(3)
        while "Compiling: 75% after" not in caplog.text:
            assert any(thread.name == "dsv4jax-progress" for thread in threading.enumerate())
    assert caplog.messages[0].startswith("Compiling: 0% after")
    assert re.fullmatch(r"Compiling took [\d.]+ s", caplog.messages[-1]) and "━" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "backend", "expected"),
    [
        ("", Backend("pallas", H100), "fp8"),
        ("--activations=bf16", Backend("pallas", H100), "bf16"),
        ("--dtype=float32", Backend("pallas", H100), "bf16"),
        ("--model=flash-4.1 --random_weights", Backend("pallas", H100), "fp8"),
        ("", Backend("triton", RTX_PRO_6000), "bf16"),
        ("", Backend(), "bf16"),
        ("--activations=fp8", Backend(), "fp8"),
    ],
)
def test_activations_are_fp8_by_default_only_on_the_hopper_kernels(parse, line, backend, expected):
    assert parse(line).activations_from_flags(backend) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--record_experts", "bf16"),
        ("--record_experts --activations=auto", "bf16"),
        ("--record_experts --activations=fp8", "fp8"),
    ],
)
def test_a_server_that_records_for_a_trainer_keeps_bf16_by_default(parse, monkeypatch, line, expected):
    monkeypatch.setattr(parse.serve, "_adapters", lambda: int("this stops the start"))
    assert in_process.call(parse.serve, *line.split()) == 1
    assert parse.serve.engine_flags.activations_from_flags(Backend("pallas", H100)) == expected
