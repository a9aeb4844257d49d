"""The native launcher: the host functions that a plan calls on a GPU, and the loops that record, play and patch.

Each takes a context, whose words are named below, and returns the runtime's error code. A tape holds a run's
launches, each as its kernel's number, its count of words, and the words.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from anyshape.compiler.dtype import DType
from anyshape.compiler.symbolic import Dim
from anyshape.targets.codegen import ir, native
from anyshape.targets.codegen.emitter import Emitter, ValueLike
from anyshape.targets.codegen.ir import Pointer, Value
from anyshape.targets.gpu.abi import GRID_X

STREAM, KERNELS, TAPE, DEVICE = range(4)  # KERNELS is the address of the table of function handles
TAPE_ROOM = 4  # the words that the tape can hold
PRODUCER = 5  # the stream on which a repeated call's tensors are made
PRODUCED, FINISHED = 6, 7  # the events that stand for those tensors, and for the last run
SEND, RECEIVE = 8, 11  # the copies before and after a repeated call, each as its target, its source and its bytes
FUNCTIONS = 14  # from here on, the addresses of the dialect's functions
TAPE_END, TAPE_LAUNCHES, TAPE_SIGNATURE, TAPE_START = range(4)
LONGEST_TAPE = 1 << 20  # words: some tens of thousands of launches
MOST_ARGUMENTS = 512


@dataclass(frozen=True)
class LaunchWords:
    """A launch, as the plan describes it: `count` words, of which the geometry comes first."""

    function: Value
    words: Pointer
    count: Dim


class Dialect(ABC):
    """A runtime's C interface.

    `functions` maps each role to a C function that returns an int. These roles are needed: current(&context),
    make_current(context), record_event(event, stream), wait_event(stream, event, flags), synchronize(stream),
    copy(to, source, bytes, ..., stream) and launch_graph(executable, stream).
    """

    functions: dict[str, str]
    copy_kind: tuple[int, ...] = ()  # arguments of "copy" that come before the stream

    @abstractmethod
    def start(self, emit: Calls, launch: LaunchWords) -> None:
        """Enqueue a kernel on the context's stream."""

    @abstractmethod
    def update(self, emit: Calls, launch: LaunchWords, executable: Value, node: Value) -> None:
        """Give a graph's kernel node another launch of the same kernel."""


class Calls(Emitter):
    """An emitter for a function that takes the context, and returns the code of the first call that fails."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self.dialect = dialect
        self.context = Pointer(DType.i64, "context", writable=True, alignment=8)

    def word(self, at: int) -> Value:
        return self.load(self.context, at)

    def runtime(self, role: str, *arguments: ValueLike | Pointer) -> None:
        function = self.word(FUNCTIONS + list(self.dialect.functions).index(role))
        self.check(self.cast(self.call(function, DType.i32, *arguments), DType.i64))

    def check(self, code: Value) -> None:
        with self.when(self("not", self("eq", code, 0))):
            self.leave(code)

    def launch(self, kernel: Value, words: Pointer, count: Value) -> LaunchWords:
        handles = self.locate(self.word(KERNELS), DType.i64)
        return LaunchWords(self.load(handles, self.define("kernel", kernel)), words, self.define("count", count))

    def point_at_arguments(self, launch: LaunchWords, first: Dim, pointers: Pointer, at: Dim = 0) -> None:
        """Fill `pointers`, from `at` on, with the address of each word from `first` on, as both runtimes want."""
        with self.loop(launch.count - first) as i:
            self.store(pointers, at + i, self.address(launch.words, first + i))

    @contextmanager
    def each_launch(self, tape: Pointer) -> Iterator[tuple[Dim, Dim, Dim]]:
        """Loop over a tape: each launch's number, its position, and its count of words."""
        position = self.variable(self.value(TAPE_START))
        with self.loop(self.define("launches", self.load(tape, TAPE_LAUNCHES))) as number:
            at = self.define("at", self.read(position))
            count = self.define("count", self.load(tape, at + 1))
            self.assign(position, at + 2 + count)
            yield number, at, count

    def differ(self, a: Pointer, b: Pointer, at: Dim, count: Dim) -> Value:
        bits = self.variable(self.value(0))
        with self.loop(count) as i:
            self.assign(bits, self("or", self.read(bits), self("xor", self.load(a, at + i), self.load(b, at + i))))
        return self("not", self("eq", self.read(bits), 0))

    def finish(self, name: str, *parameters: Value | Pointer, result: ValueLike = 0) -> ir.Function:
        self.leave(result)
        return self.function(name, [self.context, *parameters], Value(DType.i64))


def _words(hint: str) -> Pointer:
    return Pointer(DType.i64, hint, writable=True, alignment=8)


def _integers(*hints: str) -> list[Value]:
    return [Value(DType.i64, hint=hint) for hint in hints]


def _skip_if_empty(emit: Calls, words: Pointer) -> None:
    """A phase that these sizes do not need has no blocks."""
    with emit.when(emit("eq", emit.load(words, GRID_X), 0)):
        emit.leave(0)


def _launch(emit: Calls) -> ir.Function:
    (kernel, count), words = _integers("kernel", "count"), _words("words")
    _skip_if_empty(emit, words)
    emit.dialect.start(emit, emit.launch(kernel, words, count))
    return emit.finish("launch", kernel, words, count)


def _record(emit: Calls) -> ir.Function:
    """Stands in for `launch`, appending to the context's tape. The signature is a hash of the kernels' numbers.

    What does not fit is only counted, so the tape's end then says how much room it needs.
    """
    (kernel, count), words = _integers("kernel", "count"), _words("words")
    _skip_if_empty(emit, words)
    tape = emit.locate(emit.word(TAPE), DType.i64)
    end, length = emit.define("end", emit.load(tape, TAPE_END)), emit.define("length", count)
    with emit.when(emit("le", end + 2 + length, emit.word(TAPE_ROOM))):
        emit.store(tape, end, kernel)
        emit.store(tape, end + 1, count)
        with emit.loop(length) as i:
            emit.store(tape, end + 2 + i, emit.load(words, i))
    emit.store(tape, TAPE_END, end + 2 + length)
    emit.store(tape, TAPE_LAUNCHES, emit("add", emit.load(tape, TAPE_LAUNCHES), 1))
    mixed = emit("mul", emit("add", emit.load(tape, TAPE_SIGNATURE), emit("add", kernel, 1)), 0x2545F4914F6CDD1D)
    emit.store(tape, TAPE_SIGNATURE, mixed)
    return emit.finish("record", kernel, words, count)


def _record_copy(emit: Calls) -> ir.Function:
    """Stands in for `copy`. A tape holds only launches, so this makes it too long to be played."""
    to, source, size = _integers("to", "source", "size")
    with emit.when(emit("lt", 0, size)):
        emit.store(emit.locate(emit.word(TAPE), DType.i64), TAPE_END, LONGEST_TAPE + 1)
    return emit.finish("record_copy", to, source, size)


def _transfer(emit: Calls, name: str) -> ir.Function:
    to, source, size = _integers("to", "source", "size")
    with emit.when(emit("lt", 0, size)):
        kind = [emit.value(number, DType.i32) for number in emit.dialect.copy_kind]
        emit.runtime("copy", to, source, size, *kind, emit.word(STREAM))
    if name == "read":
        emit.runtime("synchronize", emit.word(STREAM))
    return emit.finish(name, to, source, size)


def _play(emit: Calls) -> ir.Function:
    tape = _words("tape")
    with emit.each_launch(tape) as (_, at, count):
        words = emit.address(tape, at + 2)
        emit.check(emit.call("launch", DType.i64, emit.context, emit.load(tape, at), words, count))
    return emit.finish("play", tape)


def _changes(emit: Calls) -> ir.Function:
    """How many launches differ between two tapes, or -1 if they are not of the same kernels."""
    tape, other = _words("tape"), _words("other")
    with emit.when(emit.differ(tape, other, 0, TAPE_START)):
        emit.leave(-1)
    changed = emit.variable(emit.value(0))
    with emit.each_launch(tape) as (_, at, count):
        with emit.when(emit.differ(tape, other, at, 2)):
            emit.leave(-1)
        emit.assign(
            changed, emit("add", emit.read(changed), emit.cast(emit.differ(tape, other, at + 2, count), DType.i64))
        )
    return emit.finish("changes", tape, other, result=emit.read(changed))


def _patch(emit: Calls) -> ir.Function:
    """Bring a graph, and the tape `held` that says what it holds, into line with a tape of the same kernels.

    The graph's `nodes` are the launches from `first` up to `stop`.
    """
    tape, held, nodes = map(_words, ("tape", "held", "nodes"))
    executable, first, stop = _integers("executable", "first", "stop")
    with (
        emit.each_launch(tape) as (number, at, count),
        emit.when(emit("and", emit("le", first, number), emit("lt", number, stop))),
        emit.when(emit.differ(tape, held, at + 2, count)),
    ):
        launch = emit.launch(emit.load(tape, at), emit.locate(emit.address(tape, at + 2), DType.i64), emit.value(count))
        emit.dialect.update(emit, launch, executable, emit.load(nodes, number))
        with emit.loop(count) as i:
            emit.store(held, at + 2 + i, emit.load(tape, at + 2 + i))
    return emit.finish("patch", tape, held, nodes, executable, first, stop)


def _replay(emit: Calls) -> ir.Function:
    executable, wait = _integers("executable", "wait")
    emit.runtime("launch_graph", executable, emit.word(STREAM))
    with emit.when(emit("lt", 0, wait)):
        emit.runtime("synchronize", emit.word(STREAM))
    return emit.finish("replay", executable, wait)


def _follow(emit: Calls) -> ir.Function:
    """Have the context's stream wait for the work that is on another now."""
    (producer,) = _integers("producer")
    with emit.when(emit("not", emit("eq", producer, emit.word(STREAM)))):
        emit.runtime("record_event", emit.word(PRODUCED), producer)
        emit.runtime("wait_event", emit.word(STREAM), emit.word(PRODUCED), 0)
    return emit.finish("follow", producer)


def _mark(emit: Calls) -> ir.Function:
    emit.runtime("record_event", emit.word(FINISHED), emit.word(STREAM))
    return emit.finish("mark")


def _replay_in_order(emit: Calls) -> ir.Function:
    executable, wait = _integers("executable", "wait")

    def copy(at: int) -> None:
        emit.check(emit.call("copy", DType.i64, emit.context, *map(emit.word, range(at, at + 3))))

    emit.check(emit.call("follow", DType.i64, emit.context, emit.word(PRODUCER)))
    copy(SEND)
    emit.runtime("launch_graph", executable, emit.word(STREAM))
    copy(RECEIVE)
    with emit.when(emit("eq", wait, 0)):
        emit.check(emit.call("mark", DType.i64, emit.context))
    with emit.otherwise():
        emit.runtime("synchronize", emit.word(STREAM))
    return emit.finish("replay_in_order", executable, wait)


def _repeat(emit: Calls) -> ir.Function:
    """All of a repeated call, from entering the device to leaving it."""
    executable, wait = _integers("executable", "wait")
    previous = emit.allocate("previous", DType.i64, 1)
    emit.store(previous, 0, 0)  # HIP writes only the low half
    emit.runtime("current", previous)
    foreign = emit("not", emit("eq", emit.load(previous, 0), emit.word(DEVICE)))
    with emit.when(foreign):
        emit.runtime("make_current", emit.word(DEVICE))
    code = emit.call("replay_in_order", DType.i64, emit.context, executable, wait)
    with emit.when(foreign):
        emit.runtime("make_current", emit.load(previous, 0))
    return emit.finish("repeat", executable, wait, result=code)


@cache
def launcher(dialect: Dialect) -> native.Library:
    functions = [write(Calls(dialect)) for write in (_launch, _record, _record_copy, _play, _changes, _patch, _replay)]
    functions += [_transfer(Calls(dialect), name) for name in ("read", "copy")]
    functions += [write(Calls(dialect)) for write in (_follow, _mark, _replay_in_order, _repeat)]
    return native.Library(native.compile_unit(functions).binary)
