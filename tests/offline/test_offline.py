"""Files of requests, run on the fake runner."""

import asyncio
import errno
import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest

from checkpoints.byte_tokenizer import byte_tokenizer
from dsv4jax.config import FLASH
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.request import EngineFailed
from dsv4jax.offline import batch, fingerprint
from dsv4jax.offline.requests import read_lines
from dsv4jax.offline.results import ResultFile
from dsv4jax.server.service import Service
from tests.support import in_process
from tests.support.fake_runner import EOS, FakeRunner, make_limits
from tests.support.full_disk import room_for

TOKENIZER = byte_tokenizer()
SETTINGS = {"model": "fake"}
RELEASED = Path(__file__).parents[1] / "released"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"thinking": False}}


def prompts(*texts):
    return [json.dumps({"prompt": text, "max_tokens": 40}, ensure_ascii=False) for text in texts]


class Files:
    """The model repeats its prompt."""

    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_text("\n".join(lines) + "\n", encoding="utf-8")

    def engine(self, **limits):
        self.runner = FakeRunner(make_limits(slots=2, **limits), script=lambda prompt: prompt)
        return EngineCore(self.runner, tokenizer=TOKENIZER, eos_token_id=EOS)

    def command(self, *flags):
        """Runs the command itself, and returns its exit status."""
        with in_process.imported("dsv4jax.offline") as offline:
            offline.engine_flags.engine_from_flags = self.engine
            offline.engine_flags.warm_up_from_flags = lambda engine: None
            # A full collection takes a second in a process that has run other tests.
            with mock.patch("gc.collect"):
                return in_process.call(offline, "--input", self.input, "--output", self.output, *flags)

    def run(self, on_record=lambda record: None, **limits):
        """Returns the numbers of the lines that ran."""
        engine = self.engine(**limits)
        service = Service(engine, "fake")
        engine.start()
        try:
            with ResultFile(self.output, read_lines(self.input), SETTINGS) as results:
                results.start(engine.limits.max_context)
                asyncio.run(batch.run(service, results.todo, lambda done: (results.append(done), on_record(done))))
        finally:
            service.close()
            engine.close()
        return [line.number for line in results.todo]

    def records(self):
        return sorted(map(json.loads, self.output.read_bytes().splitlines()), key=lambda record: record["line"])

    def texts(self):
        return [(record["line"], record["response"]["body"]["choices"][0]["text"]) for record in self.records()]


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def test_bare_bodies_and_batch_lines(files):
    wrapped = {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": CHAT | {"model": "fake"}}
    files.write(map(json.dumps, [{"prompt": "ab", "n": 2, "custom_id": 7}, CHAT, wrapped]))
    files.run()
    completion, *chats = records = files.records()
    assert [record["custom_id"] for record in records] == [7, None, "c"]
    assert [choice["text"] for choice in completion["response"]["body"]["choices"]] == ["ab", "ab"]
    assert all("Hi" in chat["response"]["body"]["choices"][0]["message"]["content"] for chat in chats)


def test_a_file_saved_on_windows(files):
    first, second = prompts("é\u2028鬱", "b")
    files.input.write_bytes(f"\ufeff{first}\r\n\r\n  \r\n{second}".encode())
    files.run()
    assert files.texts() == [(1, "é\u2028鬱"), (4, "b")]


def test_bad_lines_are_reported_by_number_and_the_rest_run(files):
    bad = {
        b'{"prompt": "a"': "not valid JSON .*column 15",
        b'{"prompt": "\xe9"}': "not UTF-8",
        b"[1]": "JSON object",
        b"[" * 100_000: "cannot be read",
        b'{"text": "a"}': "'messages', 'prompt' or 'input'",
        b'{"prompt": "a", "temperature": NaN}': "temperature",
        b'{"prompt": [9999], "custom_id": "\\ud800"}': "9999",
        b'{"prompt": "a", "custom_id": []}': "custom_id",
        b'{"prompt": "a", "custom_id": true}': "custom_id",
        b'{"prompt": "a", "stream": true}': "stream",
        b'{"prompt": "a", "model": "other"}': "other",
        b'{"body": {"prompt": "a"}, "url": "/v1/embeddings"}': "embeddings",
        b'{"body": {"prompt": "a"}, "url": 5}': "url",
        b'{"body": {"prompt": "a"}, "method": "GET"}': "method",
        b'{"body": {"prompt": "a"}, "max_tokens": 5}': "max_tokens",
        b'{"body": "a"}': "body",
    }
    files.input.write_bytes(b"\n".join([*bad, b'{"prompt": "a"}']))
    files.run()
    *failures, good = files.records()
    assert good["error"] is None
    for number, (record, cause) in enumerate(zip(failures, bad.values(), strict=True), 1):
        assert record["line"] == number and record["response"] is None
        assert record["error"]["code"] < 500 and re.search(cause, record["error"]["message"])


def test_resuming_from_any_cut_loses_and_doubles_nothing(files):
    files.write(prompts("鬱", "same", "same", "d"))
    files.run()
    whole, expected = files.output.read_bytes(), files.texts()
    end = whole.index(b"\n")
    for cut in (0, 5, end - 1, end, end + 1, end + 30, len(whole) - 9, len(whole)):
        files.output.write_bytes(whole[:cut])
        assert len(files.run()) == 4 - whole[: cut + 1].count(b"\n")
        assert files.texts() == expected
    assert sorted(path.name for path in files.input.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_after_an_edit_only_fixed_and_new_lines_run(files):
    files.write(["oops", "oops again", *prompts("c")])
    files.run()
    files.write(prompts("a", "c", "d"))
    assert files.run() == [1, 3]
    assert files.texts() == [(1, "a"), (2, "c"), (3, "d")]


def test_an_engine_failure_stops_the_run_and_keeps_what_is_done(files):
    files.write(prompts(*(str(i) * i for i in range(1, 21))))
    with pytest.raises(EngineFailed, match="lost"):
        files.run(lambda record: setattr(files.runner, "error", RuntimeError("device lost")))
    done = len(files.texts())
    assert 0 < done < 20 and len(files.run()) == 20 - done
    assert files.texts() == [(i, str(i) * i) for i in range(1, 21)]


@pytest.mark.parametrize("content", [b"notes", b'{"prompt": "a"}\n', None], ids=["text", "requests", "other_results"])
def test_an_output_that_holds_anything_else_is_left_alone(files, content):
    files.write(prompts("a"))
    files.run()
    files.write(prompts("b"))
    content = content or files.output.read_bytes()
    files.output.write_bytes(content)
    with pytest.raises(ValueError, match="another output file"):
        files.run()
    assert files.output.read_bytes() == content


def test_two_runs_cannot_share_an_output(files):
    files.write(prompts("a"))
    with ResultFile(files.output, read_lines(files.input), SETTINGS), pytest.raises(ValueError, match="another run"):
        files.run()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "holds no requests"),
        ('{"prompt": "a"}\n'.encode("utf-16"), "no request that can be read; line 1: The line is not UTF-8"),
        (b'[\n {"prompt": "a"},\n]', "no request that can be read; line 1: .* one whole request on each line"),
        (b'{"custom_id": "q", "prompt": "a"}\n?\n{"custom_id": "q", "body": {}}', "lines 1 and 3 .* custom_id, 'q'"),
        (b'{"custom_id": 0, "prompt": "a"}\n' * 2, "lines 1 and 2 have the same custom_id, 0"),
    ],
)
def test_an_input_that_is_wrong_as_a_whole_is_refused(files, content, message):
    files.input.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_lines(files.input)


def test_the_command_names_failed_lines_and_exits_with_2(files, capsys):
    files.write([*prompts("a"), "oops", *prompts("b")])
    assert files.command() == 2
    log = capsys.readouterr().err
    assert "line 2: The line is not valid JSON" in log and "2 of 3 results" in log
    assert [record["error"] is None for record in files.records()] == [True, False, True]


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(FLASH.to_json()))
    (folder / "model.safetensors").write_bytes(bytes(2**21))
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (folder / name).touch()
    return folder


# The flags that change answers, each with another value and the difference that the refusal must name.
CHANGES = {
    "model": ("nano", r'model was ".*checkpoint" and is now "nano"'),
    "served_model_name": ("other", 'and is now "other"'),
    "random_weights": ("true", "random_weights was false and is now true"),
    "config_overrides": ('{"index_topk": 8}', 'config_overrides was null and is now {"index_topk": 8}'),
    "tokenizer": (__file__, "tokenizer was null"),
    "adapter": ("{checkpoint}", "adapter was null and is now"),
    "chat_encoder": ("0731", 'chat_encoder was "first" and is now "0731"'),
    "dtype": ("float32", 'dtype was "bfloat16" and is now "float32"'),
    "activations": ("fp8", 'activations was ".*" and is now "fp8"'),
    "quantize_cache": ("false", "quantize_cache was true and is now false"),
}
TESTED_APART = "revision max_context cache_tokens"  # the KV cache's size can only lower the engine's max_context
HARMLESS = """
    context_parallel max_prefill_delay_ms host_cache_gb native_fp4
    input output mesh hosts host_index coordinator host_timeout_s gpu_memory_utilization backend tuning_table
    graph_collectives compilation_cache_dir max_batch_size chunk_size max_queue step_timeout_s prefix_cache draft_tokens
    token_buckets exchange admission spare_experts placement engram_tables prefill_skipping
"""


def test_every_flag_is_known_to_change_answers_or_not():
    with in_process.imported("dsv4jax.offline"):
        names = {flag.name for flags in in_process.project_flags().values() for flag in flags}
    assert names == {*CHANGES, *TESTED_APART.split(), *HARMLESS.split()}


def test_resuming_with_other_settings_is_refused_by_name(files, checkpoint, capsys):
    files.write(prompts("a"))
    assert files.command(f"--model={checkpoint}") == 0
    before = files.output.read_bytes()
    files.write(prompts("a", "b"))
    for flag, (value, difference) in CHANGES.items():
        assert files.command(f"--model={checkpoint}", f"--{flag}={value.replace('{checkpoint}', str(checkpoint))}") == 1
        assert re.search(difference, capsys.readouterr().err)
    assert files.output.read_bytes() == before

    moved = shutil.copytree(checkpoint, checkpoint.with_name("moved"), copy_function=shutil.copy)
    assert files.command(f"--model={moved}", f"--served_model_name={checkpoint}", "--mesh=2", "--chunk_size=8") == 0
    assert files.texts() == [(1, "a"), (2, "b")]

    (checkpoint / "model.safetensors").write_bytes(bytes(2**20) + b"\1" * 2**14 + bytes(2**20 - 2**14))
    assert files.command(f"--model={checkpoint}") == 1
    assert "other settings: checkpoint was" in capsys.readouterr().err


@pytest.mark.parametrize(("first", "recorded"), [("auto", "bf16"), ("fp8", "fp8")])
def test_a_resumed_run_keeps_its_activations_by_default(files, first, recorded):
    files.write(prompts("a"))
    assert files.command(f"--activations={first}") == 0
    files.write(prompts("a", "b"))
    assert files.command() == 0
    records = map(json.loads, files.output.read_text().splitlines())
    assert [record["settings"]["activations"] for record in records] == [recorded, recorded]


def test_resuming_after_the_branch_has_moved_is_refused(files, monkeypatch, capsys):
    files.write(prompts("a"))
    for commit, status in (("1111", 0), ("1111", 0), ("2222", 1)):
        monkeypatch.setattr("dsv4jax.checkpoint.hub.resolve_revision", lambda *_, commit=commit: commit)
        assert files.command("--model=owner/name", "--chat_encoder=first") == status
    assert 'revision was "1111" and is now "2222"' in capsys.readouterr().err


def test_a_fingerprint_covers_the_config_and_orbax_files_and_nothing_else(checkpoint):
    seen = [fingerprint.of_checkpoint(checkpoint)]
    for name in ("results.jsonl", "config.json", "orbax/top/d/0"):
        (checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
        (checkpoint / name).write_text("changed")
        seen.append(fingerprint.of_checkpoint(checkpoint))
    assert seen[0] == seen[1] and len(set(seen)) == 3


def test_max_context_may_only_rise_and_only_if_it_cut_no_reply(files):
    files.write(prompts("a", "b" * 300))
    files.run(max_context=256)
    assert [record["error"] is None for record in files.records()] == [True, False]
    with pytest.raises(ValueError, match="max_context was 256 and is now 128"):
        files.run(max_context=128)
    assert files.run(max_context=512) == [2]

    files.output.unlink()
    files.write([json.dumps({"prompt": "c" * 200, "max_tokens": 56})])
    files.run(max_context=256)
    before = files.output.read_bytes()
    with pytest.raises(ValueError, match="line 1 reached the old limit"):
        files.run(max_context=512)
    assert files.output.read_bytes() == before and sorted(os.listdir(files.input.parent)) == ["in.jsonl", "out.jsonl"]


def test_the_first_releases_results_still_resume(files, capsys):
    """They answer the first two lines, under the name `fake`; the third failed."""
    earlier = (RELEASED / "offline.jsonl").read_bytes()
    files.output.write_bytes(earlier)
    files.write(prompts("a", "é", "c"))
    assert files.command("--served_model_name=other") == 1
    assert 'model was "fake" and is now "other"' in capsys.readouterr().err
    assert files.command("--served_model_name=fake") == 0
    assert files.texts() == [(1, "a"), (2, "é"), (3, "c")]
    kept = [record for record in map(json.loads, earlier.splitlines()) if not record["error"]]
    assert files.records()[:2] == sorted(kept, key=lambda record: record["line"])


def test_a_failed_write_names_the_file_and_leaves_only_whole_records(files):
    files.write(prompts("a"))
    files.run()
    before = files.output.read_bytes()
    files.write(prompts("a", "b"))
    for size in (len(before) - 1, len(before) + 50):  # while the file is rewritten, and while a result is added
        with pytest.raises(OSError, match=r"/out\.jsonl'") as caught, room_for(size):
            files.run()
        assert caught.value.errno == errno.EFBIG
        assert files.output.read_bytes() == before
        assert sorted(os.listdir(files.input.parent)) == ["in.jsonl", "out.jsonl"]
    assert files.run() == [2]
