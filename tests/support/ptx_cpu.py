"""Runs the Hopper kernels' data-moving PTX on the CPU, for one warpgroup of 128 threads.

It knows only the instructions that the gathers and the dequantisation use. An access outside a buffer raises, and a
cp.async lands only when it is waited for. It says nothing about races between warpgroups, or about speed.
"""

import re

import ml_dtypes
import numpy as np

THREADS = 128
WORD = 0xFFFFFFFF


class Ref:
    """A view of a NumPy array, which `Machine` gives an address."""

    def __init__(self, machine, array):
        self.machine, self.array = machine, array

    @property
    def at(self):
        return _Indexer(self)

    @property
    def shape(self):
        return self.array.shape

    @property
    def address(self):
        return self.array.ctypes.data - self.machine.memory.ctypes.data

    def __getitem__(self, index):
        return self.array[index]


class _Indexer:
    def __init__(self, ref):
        self.ref = ref

    def __getitem__(self, index):
        index = slice(int(index.start), int(index.start) + index.size) if hasattr(index, "start") else int(index)
        return Ref(self.ref.machine, self.ref.array[index, ...])


def signed(x):
    return x.astype(np.int32).astype(np.int64)


def bf16x2(fn, *operands):
    halves = [x.astype(np.uint32).view(ml_dtypes.bfloat16).astype(np.float64) for x in operands]
    return fn(*halves).astype(ml_dtypes.bfloat16).view(np.uint32)


def prmt(a, b, selector):
    result = 0
    for i in range(4):
        choice = selector >> 4 * i & 15
        byte = (a | b << 32) >> 8 * (choice & 7) & 255
        result |= np.where(choice & 8, 255 * (byte >> 7), byte) << 8 * i
    return result


def lop3(a, b, c, table):
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table[0] >> i & 1]
    return np.bitwise_or.reduce(terms)


# Addresses are offsets into one small memory, so 32 bits hold every value.
OPERATIONS = {
    "add": lambda a, b: a + b,
    "and": lambda a, b: a & b,
    "bfe.u32": lambda a, start, size: a >> start & (1 << size) - 1,
    "fma.rn.bf16x2": lambda *x: bf16x2(lambda a, b, c: a * b + c, *x),
    "lop3": lop3,
    "mad": lambda a, b, c: signed(a) * signed(b) + c,
    "max.s32": lambda a, b: np.maximum(signed(a), signed(b)),
    "mov": lambda a: a,
    "mul.lo": lambda a, b: a * b,
    "mul.rn.bf16x2": lambda *x: bf16x2(np.multiply, *x),
    "or": lambda a, b: a | b,
    "prmt": prmt,
    "selp": lambda a, b, p: np.where(p, a, b),
    "setp.eq": lambda a, b: a == b,
    "setp.ge.s32": lambda a, b: signed(a) >= signed(b),
    "setp.lt.s32": lambda a, b: signed(a) < signed(b),
    "setp.ne": lambda a, b: a != b,
    "shl": lambda a, b: a << b,
    "shr": lambda a, b: a >> b,
    "vote.sync.all": lambda p, _: np.full(THREADS, p.all()),  # over all four warps, which here branch together
    "xor": lambda a, b: a ^ b,
}


class Machine:
    """Global and shared memory in one address space."""

    def __init__(self, size=2**23):
        self.memory = np.zeros(size, np.uint8)
        self.is_allocated = np.zeros(size, bool)
        self.end = 0
        self.copies = [[]]  # the groups of cp.async in flight; the last is not committed

    def put(self, array):
        """Copies an array in, with a gap before it."""
        array = np.asarray(array)
        start = (self.end // 1024 + 2) * 1024
        self.end = start + array.nbytes
        self.is_allocated[start : self.end] = True
        view = self.memory[start : self.end].view(array.dtype).reshape(array.shape)
        view[...] = array
        return Ref(self, view)

    def run(self, text, operands):
        """Runs `text` with these registers, by name, and returns all of them. Each has a value for every thread."""
        self.registers = {name: np.broadcast_to(np.int64(value) & WORD, THREADS) for name, value in operands.items()}
        skip_to = None
        for statement in re.split(r";|(?<=:)\s", text):
            statement = statement.strip()
            if statement.endswith(":"):
                skip_to = None if statement[:-1] == skip_to else skip_to
            elif statement and skip_to is None and not statement.startswith((".reg", "bar.warp")):
                negated, guard, name, rest = re.fullmatch(r"(?:@(!?)(\w+) )?(\S+) ?(.*)", statement).groups()
                active = (self.value(guard or "1") != 0) ^ bool(negated)
                if name == "bra.uni":
                    assert active.all() == active.any(), "the branch diverges"
                    skip_to = rest if active.all() else None
                elif active.any():
                    with np.errstate(all="ignore"):
                        self.execute(name, re.findall(r"\{.*?\}|[^,\s]+", rest), active)
        assert skip_to is None
        return self.registers

    def value(self, name):
        if name[0] == "{":
            low, high = map(self.value, name[1:-1].split(", "))
            return low | high << 16
        return np.full(THREADS, int(name, 0) & WORD) if name[0] in "-0123456789" else self.registers[name]

    def assign(self, name, value, active):
        old = self.registers.get(name, 0xBAD)
        self.registers[name] = np.where(active, np.int64(value) & WORD, old)

    def bytes_at(self, operand, size, active):
        register, _, offset = operand[1:-1].partition("+")
        addresses = self.value(register)[active] + int(offset or 0)
        indices = addresses[:, None] + np.arange(size)
        assert not (addresses % size).any() and self.is_allocated[indices].all(), f"{operand} is a bad address"
        return indices

    def execute(self, name, operands, active):
        if name.startswith(("ld.", "st.")):
            address, words = operands[::-1] if name[0] == "l" else operands
            words = words.strip("{}").split(", ")
            indices = self.bytes_at(address, 4 * len(words), active)
            values = np.zeros((THREADS, len(words)), np.uint32)
            if name[0] == "l":
                values[active] = self.memory[indices].view(np.uint32)
                for word, column in zip(words, values.T, strict=True):
                    self.assign(word, column, active)
            else:
                values[:] = np.stack([self.value(word) for word in words], 1)
                self.memory[indices] = values[active].view(np.uint8)
        elif name == "cp.async.commit_group":
            self.copies.append([])
        elif name == "cp.async.wait_group":
            while len(self.copies) > 1 + int(operands[0]):
                for indices, data in self.copies.pop(0):
                    self.memory[indices] = data
        elif name.startswith("cp.async"):
            destination, source = (self.bytes_at(operand, int(operands[2]), active) for operand in operands[:2])
            is_read = np.arange(int(operands[2])) < self.value(operands[-1])[active, None]  # the rest is zeros
            self.memory[destination] = 255  # so that reading it too early shows
            self.copies[-1].append((destination, self.memory[source] * is_read))
        elif name.startswith("prefetch"):
            self.bytes_at(operands[0], 1, active)
        elif operands[0][0] == "{":  # a word's two halves
            for half, shift in zip(operands[0][1:-1].split(", "), (0, 16), strict=True):
                self.assign(half, self.value(operands[1]) >> shift & 0xFFFF, active)
        else:
            (operation,) = (fn for prefix, fn in OPERATIONS.items() if name.startswith(prefix))
            self.assign(operands[0], operation(*map(self.value, operands[1:])), active)
