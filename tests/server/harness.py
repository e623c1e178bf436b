"""A real server on a loopback socket, over an engine whose runner follows a script."""

import asyncio
import contextlib
import http.client
import json
import re
import threading
import time
import warnings

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from checkpoints.byte_tokenizer import byte_tokenizer
from dsv4jax.engine.core import EngineCore
from dsv4jax.server.http import Server
from dsv4jax.server.metrics import Metrics
from dsv4jax.server.service import Service
from tests.support.fake_runner import EOS, FakeRunner, make_limits

MODEL = "test-model"
DSML = "｜DSML｜"
HI = [{"role": "user", "content": "Hi"}]
NO_THINKING = {"chat_template_kwargs": {"thinking": False}}
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def tool(name, parameters=WEATHER, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def invoke(name, /, **arguments):
    """One call, as the model writes it."""
    lines = [f'<{DSML}invoke name="{name}">']
    for key, value in arguments.items():
        bare = isinstance(value, str)
        text = value if bare else json.dumps(value, ensure_ascii=False)
        lines.append(f'<{DSML}parameter name="{key}" string="{json.dumps(bare)}">{text}</{DSML}parameter>')
    return "\n".join([*lines, f"</{DSML}invoke>\n"])


def calls(*invokes):
    return f"\n\n<{DSML}tool_calls>\n{''.join(invokes)}</{DSML}tool_calls>"


def as_v41(text):
    """Respells V4's tags as V4.1's."""
    return re.sub(f"{DSML}(?:tool_(?=calls)|(?=invoke|parameter))", f"{DSML} ", text)


def v41_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<｜System｜>"])
    return tokenizer


def wait_until(condition, give_up_s=60, every_s=0.005):
    deadline = time.monotonic() + give_up_s  # only so that a failure ends
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(every_s)


class Backend:
    """An engine and a service, with no socket."""

    def __init__(self, tokenizer=byte_tokenizer, is_0731=False, engine=None, aliases=(), **limits):
        self.tokenizer = tokenizer() if tokenizer else None
        limits = make_limits(**{"vocab_size": 384, "max_context": 4096, "chunk_size": 2048} | limits)
        self.runner = FakeRunner(limits, record_experts=(engine or {}).get("records_experts", False))
        self.engine = EngineCore(self.runner, tokenizer=self.tokenizer, eos_token_id=EOS, **engine or {})
        self.engine.start()
        self.metrics = Metrics()
        max_queue = (engine or {}).get("max_queue")
        self.service = Service(
            self.engine, MODEL, is_0731=is_0731, metrics=self.metrics, aliases=aliases, max_queue=max_queue
        )

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def say(self, reply):
        """From now on the model gives this text or these ids, then ends. With None, it draws at random."""
        ids = self.encode(reply) if isinstance(reply, str) else reply
        self.runner.script = None if reply is None else lambda prompt: ids

    @property
    def params(self):
        return self.runner.admissions[-1].params

    @property
    def prompt(self):
        return self.tokenizer.decode(list(self.runner.admissions[-1].prompt), skip_special_tokens=False)

    def idle(self):
        stats = self.engine.stats()
        return stats.running == stats.waiting == stats.pages_held == 0

    def close(self):
        self.runner.gate.set()
        self.service.close()
        self.engine.close()


class Served(Backend):
    def __init__(self, server=None, **options):
        super().__init__(**options)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.server = Server(self.metrics, **server or {})
        self.server.service = self.service
        self.port = self.run(self.server.start("127.0.0.1", 0)).result()
        self.url = f"http://127.0.0.1:{self.port}"
        self._clients = contextlib.ExitStack()
        self.openai = self.client(openai.OpenAI, "/v1", "none")
        self.anthropic = self.client(anthropic.Anthropic, "", "none")

    def client(self, kind, path, key):
        return self._clients.enter_context(kind(base_url=self.url + path, api_key=key, max_retries=0, timeout=60))

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def send(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns its connection with the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self._clients.callback(connection.close)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text

    def metric(self, name, **labels):
        """The sum of the matching samples. A name with no colon is one of the `dsv4jax_` metrics."""
        name = name if ":" in name else f"dsv4jax_{name}"
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def complete(self, prompt="Hi", **options):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the client's view of the endpoint
            return self.openai.completions.create(model=MODEL, prompt=prompt, **options)

    def chat(self, messages=HI, **options):
        return self.openai.chat.completions.create(model=MODEL, messages=messages, **options)

    def turn(self, stream, messages=HI, **options):
        """The first choice's reasoning, content, calls and finish reason, whether streamed or not."""
        if not stream:
            (choice,) = self.chat(messages, **options).choices
            return summary([choice.message.to_dict()], choice.finish_reason)
        choices = [chunk.choices[0] for chunk in self.chat(messages, stream=True, **options)]
        return summary([choice.delta.to_dict() for choice in choices], choices[-1].finish_reason)

    def close(self):
        self._clients.close()
        self.runner.gate.set()
        self.run(self.server.drain(0)).result()
        super().close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def summary(deltas, finish_reason):
    found = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls") or ()):
        name, arguments = found.get(call["index"], (call["function"].get("name"), ""))
        found[call["index"]] = name, arguments + call["function"]["arguments"]
    return {
        "reasoning": "".join(delta.get("reasoning_content") or "" for delta in deltas),
        "content": "".join(delta.get("content") or "" for delta in deltas),
        "calls": list(found.values()),
        "finish_reason": finish_reason,
    }


def events(text):
    """The JSON payloads of a stream."""
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
