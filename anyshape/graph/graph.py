"""The graph's life: from a description, through plans, to executions."""

from __future__ import annotations

import itertools
import json
import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum, auto
from typing import Any, TypeAlias

from anyshape.api.model import Model
from anyshape.compiler.ir import Program
from anyshape.errors import InputError
from anyshape.graph import checking, serialization
from anyshape.graph.compilation import compile_graph
from anyshape.graph.description import Description
from anyshape.graph.enums import BuildPlanPolicy, DataType, HeuristicMode, member
from anyshape.graph.execution import Call
from anyshape.graph.lowering import lower
from anyshape.graph.plans import Plans
from anyshape.graph.tensor import Tensor
from anyshape.targets.base import Launch

log = logging.getLogger("anyshape")

VariantPack: TypeAlias = Mapping[Any, Any]
Uids: TypeAlias = Sequence[int | Tensor] | None
Sizes: TypeAlias = Sequence[Sequence[int]] | None


class _Step(IntEnum):
    """The steps of a build, in order, under their methods' names."""

    describe = auto()
    validate = auto()
    build_operation_graph = auto()
    create_execution_plans = auto()
    check_support = auto()
    build_plans = auto()


class Graph(Description):
    """An operation graph in the manner of cuDNN's and hipDNN's. `target`, `threads` and `device` are `compile`'s."""

    def __init__(
        self,
        name: str = "",
        io_data_type: Any = DataType.FLOAT,
        intermediate_data_type: Any = DataType.FLOAT,
        compute_data_type: Any = DataType.FLOAT,
        *,
        target: str = "auto",
        is_override_shape_enabled: bool = False,
        threads: int | None = None,
        device: int = 0,
    ) -> None:
        super().__init__()
        self._target, self._device = checking.text(target, "the target"), checking.integer(device, "device", least=0)
        self._threads = None if threads is None else checking.integer(threads, "threads", least=1)
        self._done = _Step.describe
        self._program: Program | None = None
        self._plans: Plans | None = None
        self.set_name(name).set_io_data_type(io_data_type).set_intermediate_data_type(intermediate_data_type)
        self.set_compute_data_type(compute_data_type).set_override_shape_enabled(is_override_shape_enabled)

    def _changed(self) -> None:
        for tensor in self._tensors if self._done > _Step.describe else ():
            tensor._known = tensor._stated
        self._done, self._program, self._plans = _Step.describe, None, None

    def _need(self, step: _Step, call: str) -> None:
        if missing := [f"{x.name}()" for x in _Step if self._done < x <= step]:
            raise InputError(f"{call}() needs {', '.join(missing)} first; build() takes every step")

    def _begin(self, step: _Step) -> bool:
        """Whether a step is still to be taken. Those before it must have been."""
        self._need(_Step(step - 1), step.name)
        return self._done < step

    # The steps

    def validate(self) -> None:
        """Check the graph, and infer the dims, strides and types that are not set."""
        if self._begin(_Step.validate):
            self.get_tensors_by_uid()
            lowered = lower(self, overridable=False)
            for tensor, known in lowered.known.items():
                tensor._known = known
            self._done, self._program = _Step.validate, lowered.program

    def build_operation_graph(self) -> None:
        """Give each tensor that lacks a uid the lowest free one from 1, and make the program."""
        if self._begin(_Step.build_operation_graph):
            if self._overridable:
                self._program = lower(self, overridable=True).program
            self._number_tensors()
            self._done = _Step.build_operation_graph

    def _number_tensors(self) -> None:
        free = itertools.filterfalse(self.get_tensors_by_uid().__contains__, itertools.count(1))
        for tensor in self._tensors:
            if not tensor.has_uid():
                tensor._known = replace(tensor._known, uid=next(free))

    def create_execution_plans(self, modes: Sequence[HeuristicMode] = ()) -> None:
        """Compile the kernels, with all their variants. There is one cost model, which every mode selects."""
        for mode in checking.items(modes, "the heuristic modes"):
            member(HeuristicMode, mode, "each mode")
        if self._begin(_Step.create_execution_plans):
            assert self._program
            compiled = compile_graph(self, self._program, self._target, self._device)
            self._done, self._plans = _Step.create_execution_plans, Plans(compiled, self._threads, self._device)

    def check_support(self) -> None:
        """Raise unless every launch has a kernel for its sizes."""
        if self._begin(_Step.check_support):
            self._created("check_support").check_support()
            self._done = _Step.check_support

    def build_plans(self, policy: BuildPlanPolicy = BuildPlanPolicy.HEURISTICS_CHOICE) -> None:
        """Load the selected plan, which at first is plan 0, or else all of them."""
        self._begin(_Step.build_plans)
        plans, every = self._created("build_plans"), member(BuildPlanPolicy, policy, "policy") is BuildPlanPolicy.ALL
        for index in range(len(plans.names)) if every else [plans.selected]:
            plans.build(index)
        self._done = _Step.build_plans

    def build(self, modes: Sequence[HeuristicMode] = ()) -> None:
        """Take each step that is left, up to `build_plans`."""
        self.validate()
        self.build_operation_graph()
        self.create_execution_plans(modes)
        self.check_support()
        self.build_plans()

    # Plans

    def _created(self, call: str, index: object = 0) -> Plans:
        self._need(_Step.create_execution_plans, call)
        assert self._plans
        if not 0 <= checking.integer(index, "a plan's index") < len(self._plans.names):
            raise InputError(f"there is no plan {index}: the graph has {len(self._plans.names)}")
        return self._plans

    def _built(self, call: str, index: int | None = None) -> tuple[Plans, int]:
        self._need(_Step.build_plans if index is None else _Step.check_support, call)
        plans = self._created(call, index or 0)
        if index is not None and index not in plans.built:
            raise InputError(f"{call}() needs build_plan_at_index({index}) first")
        return plans, plans.selected if index is None else index

    def get_execution_plan_count(self) -> int:
        """0 until the plans are created."""
        return len(self._plans.names) if self._plans else 0

    def get_plan_name(self) -> str:
        plans = self._created("get_plan_name")
        return plans.names[plans.selected]

    def get_plan_name_at_index(self, index: int) -> str:
        return self._created("get_plan_name_at_index", index).names[index]

    def build_plan_at_index(self, index: int) -> None:
        """Load a plan, and select it."""
        self._need(_Step.check_support, "build_plan_at_index")
        plans = self._created("build_plan_at_index", index)
        plans.build(index)
        self._done, plans.selected = _Step.build_plans, int(index)

    @property
    def launches(self) -> tuple[Launch, ...]:
        """The selected plan's launch sites, as in `Model.launches`."""
        plans, index = self._built("launches")
        return plans.built[index].launches

    def get_workspace_size(self) -> int:
        """The bytes of scratch memory that the selected plan uses at the declared dims. It allocates them itself."""
        return Plans.workspace_size(*self._built("get_workspace_size"))

    def get_workspace_size_plan_at_index(self, index: int) -> int:
        index = checking.integer(index, "a plan's index")
        return Plans.workspace_size(*self._built("get_workspace_size_plan_at_index", index))

    def get_autotune_workspace_size(self) -> int:
        """The most that any built plan uses."""
        plans, _ = self._built("get_autotune_workspace_size")
        return max(map(plans.workspace_size, plans.built))

    # Execution

    def _call(
        self, plans: Plans, index: int, pack: VariantPack, workspace: Any, overrides: Sequence[Any], stream: Any = None
    ) -> tuple[Call, Model]:
        if (size := getattr(workspace, "nbytes", None)) is not None and size < (needed := plans.workspace_size(index)):
            raise InputError(f"the workspace is too small: it has {size} bytes, and the plan needs {needed}")
        return Call(self, plans.built[index], plans.repacker, pack, overrides, stream), plans.built[index]

    def execute(
        self,
        variant_pack: VariantPack,
        workspace: Any = None,
        *,
        override_uids: Uids = None,
        override_shapes: Sizes = None,
        override_strides: Sizes = None,
        stream: Any = None,
    ) -> None:
        """Run the selected plan. The pack maps a uid or tensor to an array, DLPack tensor or pointer.

        It waits, unless it is given a `stream`: see `synchronize`.
        """
        overrides = (override_uids, override_shapes, override_strides)
        Call.run(*self._call(*self._built("execute"), variant_pack, workspace, overrides, stream))

    def execute_plan_at_index(
        self,
        variant_pack: VariantPack,
        workspace: Any = None,
        index: int = 0,
        *,
        override_uids: Uids = None,
        override_shapes: Sizes = None,
        override_strides: Sizes = None,
        stream: Any = None,
    ) -> None:
        overrides = (override_uids, override_shapes, override_strides)
        Call.run(*self._call(*self._built("execute_plan_at_index", index), variant_pack, workspace, overrides, stream))

    def synchronize(self) -> None:
        """Wait for the executions that were given a stream, and raise any fault that a kernel found in them."""
        for model in self._built("synchronize")[0].built.values():
            model.synchronize()

    def autotune(
        self,
        variant_pack: VariantPack,
        workspace: Any = None,
        *,
        override_uids: Uids = None,
        override_shapes: Sizes = None,
        override_strides: Sizes = None,
    ) -> dict[int, float]:
        """Execute each built plan several times and select the fastest. Gives each one's best seconds, by index."""
        (plans, _), overrides = self._built("autotune"), (override_uids, override_shapes, override_strides)
        calls = {index: self._call(plans, index, variant_pack, workspace, overrides) for index in sorted(plans.built)}
        seconds = dict.fromkeys(calls, math.inf)
        for _, (index, (call, model)) in itertools.product(range(7), calls.items()):  # in turns, so drift is shared
            start = time.perf_counter()
            call.run(model)
            seconds[index] = min(seconds[index], time.perf_counter() - start)
        plans.selected = min(seconds, key=seconds.__getitem__)
        return seconds

    # Serialisation and comparison

    def serialize(self, format: str = "binary") -> bytes | str:
        """The description, without its build: bytes for "binary", and a str for "json"."""
        if format not in ("binary", "json"):
            raise InputError(f"the format must be 'binary' or 'json', not {format!r}")
        document = serialization.document_of(self, self._target)
        return json.dumps(document, indent=1) if format == "json" else serialization.to_binary(document)

    @classmethod
    def deserialize(
        cls, data: bytes | str, *, target: str | None = None, threads: int | None = None, device: int = 0
    ) -> Graph:
        """An unbuilt graph from either form of `serialize`, for the target that it had or for another."""
        document, _ = serialization.read(data)
        graph = cls(target=document.get("target", "auto") if target is None else target, threads=threads, device=device)
        with serialization.decoding():
            serialization.restore(graph, document["graph"])
        return graph

    def to_compiled_plan_binary(self) -> bytes:
        """The description, the compiled kernels and the choice of plan."""
        plans, index = self._built("to_compiled_plan_binary")
        document = serialization.document_of(self, self._target) | {"plan": plans.names[index]}
        return serialization.to_binary(document, plans.compiled)

    @classmethod
    def from_compiled_plan_binary(cls, data: bytes, *, threads: int | None = None, device: int = 0) -> Graph:
        """A graph that is ready to execute. The data holds native code, so load only what you trust."""
        document, reader = serialization.read(data)
        graph = cls.deserialize(data, threads=threads, device=device)
        plans = Plans(serialization.read_compiled(document, reader, device), threads, device)
        graph.validate()
        graph._number_tensors()
        graph._done, graph._plans = _Step.check_support, plans
        if (name := document.get("plan")) not in plans.names:
            log.warning("the saved plan '%s' does not exist here, so '%s' is selected", name, plans.names[0])
        graph.build_plan_at_index(plans.names.index(name) if name in plans.names else 0)
        return graph

    def logically_equals(self, other: Graph) -> bool:
        """Whether two graphs have the same properties, tensors and nodes, stated in the same order."""
        return isinstance(other, Graph) and serialization.record_of(self) == serialization.record_of(other)

    def __eq__(self, other: object) -> bool:
        """`logically_equals`, and the same target, build step and selected plan."""
        if not isinstance(other, Graph):
            return NotImplemented
        mine, theirs = ((x._target, x._done, x._plans and x.get_plan_name()) for x in (self, other))
        return mine == theirs and self.logically_equals(other)

    def __repr__(self) -> str:
        return f"<anyshape graph '{self._name}' of {len(self._nodes)} nodes on {self._target}>"
