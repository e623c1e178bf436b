"""Compiles a grammar once in a small process of its own, to learn whether that is safe to do in ours.

llguidance cannot be interrupted, a grammar of a few kilobytes can keep it busy for minutes, and a long chain of
references overflows its stack, which ends the process. The child process runs this module, and imports no NumPy or JAX.
"""

import atexit
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from multiprocessing.connection import Connection

import llguidance

from dsv4jax.engine.frontend import grammar_limits
from dsv4jax.engine.frontend.grammar_limits import GrammarTooComplex

_POLL_S = 0.02
_MAX_IDLE_CHILDREN = 2

# The vocabulary's size, its end-of-sequence token, and its special tokens with their text.
type VocabularyOutline = tuple[int, int, tuple[tuple[int, bytes], ...]]


class _Child:
    """A process that tries one grammar after another. It ends by itself when its connection closes."""

    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # so that the terminal's Ctrl-C reaches only the parent
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


# Every engine shares these. A trial that finds none starts its own child, so it never waits for another's grammar.
_idle_children: list[_Child] = []
_idle_lock = threading.Lock()


def try_compiling(source: str, outline: VocabularyOutline, cancelled: threading.Event) -> None:
    """Returns if compiling the grammar ends within the limits of time, stack and memory. It may still be invalid.

    Raises:
        GrammarTooComplex: Compiling passed one of those limits.
        CancelledError: `cancelled` was set. The work has stopped.
    """
    child = _take_child()
    try:
        child.connection.send((source, outline, grammar_limits.MAX_COMPILE_CPU_S))
        while not child.connection.poll(_POLL_S):
            if cancelled.is_set():
                raise CancelledError
        child.connection.recv()
    except (EOFError, ConnectionError):
        status = child.process.wait()
        child.kill()
        raise _explain_exit(status) from None
    except BaseException:
        child.kill()
        raise
    with _idle_lock:
        if len(_idle_children) < _MAX_IDLE_CHILDREN:
            _idle_children.append(child)
            return
    child.kill()


def _take_child() -> _Child:
    with _idle_lock:
        while _idle_children:
            child = _idle_children.pop()
            if child.process.poll() is None:
                return child
            child.kill()
    return _Child()


def _explain_exit(status: int) -> Exception:
    if status == -signal.SIGPROF:
        return GrammarTooComplex(f"compiling it takes more than the limit of {grammar_limits.MAX_COMPILE_CPU_S:g} s")
    if status in (-signal.SIGSEGV, -signal.SIGBUS):
        limit = f"{grammar_limits.MAX_COMPILE_STACK_BYTES // 2**20} MiB"
        return GrammarTooComplex(f"its rules or references nest too deeply for the limit of {limit} of stack")
    if status == -signal.SIGABRT:  # as Rust does when it gets no memory
        limit = f"{grammar_limits.MAX_COMPILE_MEMORY_BYTES // 2**30} GiB"
        return GrammarTooComplex(f"compiling it takes more than the limit of {limit} of memory")
    return RuntimeError(f"the process that compiles grammars ended with status {status}")


@atexit.register
def _kill_idle_children() -> None:
    with _idle_lock:
        while _idle_children:
            _idle_children.pop().kill()


# The rest runs in the child.


@dataclasses.dataclass
class _StandInTokenizer:
    """A tokenizer as `llguidance.TokenizerWrapper` takes it, whose last 256 tokens are the single bytes."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return [len(self.tokens) - 256 + byte for byte in text]


@functools.lru_cache(maxsize=4)
def _stand_in_vocabulary(outline: VocabularyOutline) -> llguidance.LLTokenizer:
    """Returns a vocabulary with all the ids and names that a grammar can use. The real one takes seconds to index."""
    size, eos_token_id, special_tokens = outline
    tokens = [b""] * size + [bytes([byte]) for byte in range(256)]
    for token, text in special_tokens:
        tokens[token] = text
    stand_in = _StandInTokenizer(tokens, [token for token, _ in special_tokens], eos_token_id)
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(stand_in))


def _serve(connection: Connection) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            source, outline, cpu_limit_s = connection.recv()
            vocabulary = _stand_in_vocabulary(outline)
            signal.setitimer(signal.ITIMER_PROF, cpu_limit_s)  # counts CPU time, and its signal ends the process
            grammar_limits.new_matcher(vocabulary, source).compute_bitmask()
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(None)


def _main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    memory = grammar_limits.MAX_COMPILE_MEMORY_BYTES
    with contextlib.suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    threading.stack_size(grammar_limits.MAX_COMPILE_STACK_BYTES)
    thread = threading.Thread(target=_serve, args=(Connection(int(sys.argv[1])),))
    thread.start()
    thread.join()


if __name__ == "__main__":
    _main()
