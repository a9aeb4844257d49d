"""A program in forms other than IR text: JSON, Graphviz, and an ONNX file for Netron to draw."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from anyshape import ops
from anyshape.compiler.ir import Guard, Instruction, Module, Port, Program, attribute_names, parameter_name
from anyshape.compiler.shape import Dims
from anyshape.driver.output import printable
from anyshape.targets.codegen.group import Group


def dims_json(dims: Dims) -> list[int | str]:
    return [dim if isinstance(dim, int) else getattr(dim, "name", None) or str(dim) for dim in dims]


def ports_json(ports: Iterable[Port]) -> list[dict[str, Any]]:
    return [{"name": port.name, "type": port.dtype.name, "dims": dims_json(port.dims)} for port in ports]


def guard_text(guard: Guard) -> str:
    relation = "broadcasts to" if guard.relation == "~" else guard.relation
    return f"{guard.left} {relation} {guard.right}" + (f", for {guard.reason}" if guard.reason else "")


def label(ins: Instruction) -> str:
    """A word or two for what an instruction does."""
    match ins.op:
        case ops.Parameter(name) | ops.Pointwise(name):
            return name
        case ops.Fused(kind, body):
            return Group(kind, body, (), 1).name
        case ops.Reduce(combiner):
            return f"reduce_{combiner}"
    return ins.op.mnemonic


def _attribute_json(value: object) -> Any:
    if isinstance(value, Module):
        return module_json(value)
    if isinstance(value, tuple):
        return [_attribute_json(item) for item in value]
    return value if isinstance(value, int | float | str | None) else str(value)


def module_json(module: Module) -> dict[str, Any]:
    """An instruction is known by its position, with the parameters first."""
    ids = {ins: position for position, ins in enumerate(module)}
    instructions = []
    for ins in module:
        names = () if isinstance(ins.op, ops.Constant) else attribute_names(type(ins.op))
        instructions.append(
            {
                "op": ins.op.mnemonic,
                "attributes": {name: _attribute_json(getattr(ins.op, name)) for name in names},
                "inputs": [ids[x] for x in ins.inputs],
                "shapes": [{"type": x.dtype.numpy.name, "dims": dims_json(x.dims)} for x in ins.shapes],
                "nodes": ins.nodes,
            }
        )
    outputs, guards = [ids[x] for x in module.outputs], list(map(guard_text, module.guards))
    return {"instructions": instructions, "outputs": outputs, "guards": guards}


def program_json(program: Program) -> dict[str, Any]:
    ports = {"inputs": ports_json(program.inputs), "outputs": ports_json(program.outputs)}
    return ports | {"main": module_json(program.main)}


def graphviz(program: Program) -> str:
    def quoted(*lines: str) -> str:
        return (
            '"'
            + "\\n".join(printable(x).replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ") for x in lines)
            + '"'
        )

    ids = {ins: f"n{position}" for position, ins in enumerate(program.main)}
    lines = ["digraph program {", '  node [shape=box, fontname="monospace"]']
    for ins, name in ids.items():
        style = ", style=rounded" if not ins.inputs else ", style=dashed" if isinstance(ins.op, ops.View) else ""
        lines.append(f"  {name} [label={quoted(label(ins), *map(str, ins.shapes))}{style}]")
        lines += [f"  {ids[x]} -> {name}" for x in ins.inputs]
    for position, (name, x) in enumerate(zip(program.output_names, program.main.outputs)):
        lines += [f"  out{position} [label={quoted(name)}, style=rounded]", f"  {ids[x]} -> out{position}"]
    return "\n".join([*lines, "}"]) + "\n"


def netron(program: Program) -> bytes:
    """The main module as ONNX nodes of a private domain, without the weights. It is for looking at, not for running."""
    from onnx import helper

    main = program.main
    names = {x: parameter_name(x) for x in main.parameters} | {x: f"%{i}" for i, x in enumerate(main.instructions)}

    def described(x: Instruction) -> Any:
        return helper.make_tensor_value_info(
            names[x], helper.np_dtype_to_tensor_dtype(x.dtype.numpy), dims_json(x.dims)
        )

    nodes = []
    for ins in main.instructions:
        fields = () if isinstance(ins.op, ops.Constant) else attribute_names(type(ins.op))
        attributes: dict[str, Any] = {field: str(getattr(ins.op, field)) for field in fields}
        node = helper.make_node(label(ins), [names[x] for x in ins.inputs], [names[ins]], domain="anyshape")
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        node.doc_string = ", ".join(ins.nodes)
        nodes.append(node)
    ports = [list(map(described, side)) for side in (main.parameters, main.outputs)]
    graph = helper.make_graph(nodes, "main", ports[0], ports[1], value_info=list(map(described, main.instructions)))
    content: bytes = helper.make_model(graph, opset_imports=[helper.make_opsetid("anyshape", 1)]).SerializeToString()
    return content
