"""Files of requests, run on the fake runner."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints.byte_tokenizer import byte_tokenizer
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.request import EngineFailed
from dsv4jax.offline import jsonl
from dsv4jax.server.service import Service
from tests.support.fake_runner import EOS, FakeRunner, make_limits

TOKENIZER = byte_tokenizer()
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"thinking": False}}


def prompts(*texts):
    return [json.dumps({"prompt": text, "max_tokens": 40}, ensure_ascii=False) for text in texts]


class Files:
    """The model repeats its prompt."""

    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_text("\n".join(lines) + "\n", encoding="utf-8")

    def run(self, on_record=lambda record: None):
        """Returns the numbers of the lines that ran."""
        self.runner = FakeRunner(make_limits(slots=2), script=lambda prompt: prompt)
        engine = EngineCore(self.runner, tokenizer=TOKENIZER, eos_token_id=EOS)
        service = Service(engine, "fake")
        engine.start()
        try:
            with jsonl.resume(self.output, jsonl.read_lines(self.input)) as (output, todo):
                asyncio.run(jsonl.run(service, todo, output, on_record))
        finally:
            service.close()
            engine.close()
        return [line.number for line in todo]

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
    with jsonl.resume(files.output, jsonl.read_lines(files.input)), pytest.raises(ValueError, match="another run"):
        files.run()


def test_an_empty_input_is_refused(files):
    files.write([" "])
    with pytest.raises(ValueError, match="no requests"):
        files.run()


COMMAND_ON_THE_FAKE_RUNNER = """
from unittest import mock
from absl import app
from dsv4jax.offline import __main__ as offline
from tests.offline.test_offline import EOS, TOKENIZER, EngineCore, FakeRunner

engine = EngineCore(FakeRunner(), tokenizer=TOKENIZER, eos_token_id=EOS)
engine.warm_up = offline.engine_flags.model_from_flags = mock.Mock()
offline.engine_flags.engine_from_flags = lambda model: engine
app.run(offline.main)
"""


def test_the_command_names_failed_lines_and_exits_with_2(files):
    files.write([*prompts("a"), "oops", *prompts("b")])
    command = [sys.executable, "-c", COMMAND_ON_THE_FAKE_RUNNER, "--input", files.input, "--output", files.output]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 2, done.stderr
    assert "line 2: The line is not valid JSON" in done.stderr and "2 of 3 results" in done.stderr
    assert [record["error"] is None for record in files.records()] == [True, False, True]
