"""Asks a running server the held-out cases, and prints the share that it gets exactly right.

python -m checkpoints.evaluate --url http://127.0.0.1:8000
"""

import asyncio
import json
from random import Random

import aiohttp
from absl import flags

from checkpoints import data
from dsv4jax.cli.command import command, run

_URL = flags.DEFINE_string("url", "http://127.0.0.1:8000", "The address of `dsv4jax serve`.")
_CASES = flags.DEFINE_integer("cases", 200, "How many cases of each task to ask.", lower_bound=1)
_MAX_TOKENS = flags.DEFINE_integer("max_tokens", 128, "The most tokens that a reply may have.", lower_bound=1)
_CONCURRENCY = 32


def _gist(message: data.Message) -> tuple[str, list[tuple[str, object]]]:
    """Returns what must match: the answer and the calls, but not the reasoning."""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return (message.get("content") or "").strip(), [(call["name"], json.loads(call["arguments"])) for call in calls]


async def _is_right(session: aiohttp.ClientSession, case: data.Case) -> bool:
    """Plays the user and the tools. The history holds the server's own replies."""
    history: list[data.Message] = []
    for message in case.messages:
        if message["role"] == "tool":
            message = message | {"tool_call_id": history[-1]["tool_calls"][0]["id"]}
        elif message["role"] == "assistant":
            body = {
                "messages": history,
                "temperature": 0,
                "max_tokens": _MAX_TOKENS.value,
                "chat_template_kwargs": {"thinking": case.thinking},
            }
            if case.tools:
                body["tools"] = case.tools
            async with session.post(f"{_URL.value}/v1/chat/completions", json=body) as response:
                if response.status != 200:
                    raise ValueError(f"the server answered {response.status}: {await response.text()}")
                reply = (await response.json())["choices"][0]["message"]
            try:
                if _gist(reply) != _gist(message):
                    return False
            except json.JSONDecodeError:  # a call that was cut short
                return False
            message = reply
        history.append(message)
    return True


async def _evaluate() -> None:
    connector = aiohttp.TCPConnector(limit=_CONCURRENCY)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None)) as session:
        print("| Task | Right |\n|---|--:|")
        for task in data.TASKS:
            rng = Random(task)
            cases = [data.draw(task, rng, held_out=True) for _ in range(_CASES.value)]
            right = sum(await asyncio.gather(*(_is_right(session, case) for case in cases)))
            print(f"| {task} | {right} of {len(cases)} |", flush=True)


@command
def main() -> None:
    """Prints a table of the tasks."""
    try:
        asyncio.run(_evaluate())
    except aiohttp.ClientError as error:
        raise ConnectionError(error) from None


if __name__ == "__main__":
    run(main)
