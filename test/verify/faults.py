"""Faults to plant in the compiler, each through pytest's monkeypatch."""

from anyshape import ops, passes
from anyshape.compiler.builder import Builder
from anyshape.compiler.rewrite import transform
from anyshape.targets import building
from anyshape.targets.codegen.group import Group


def wrong_rewrite(monkeypatch):
    """The layout pass turns relu into abs."""

    def spoil(ins, inputs, build):
        return build(ops.Pointwise("abs"), *inputs) if ins.op == ops.Pointwise("relu") else None

    def layout(module, sound=passes.layout):
        return transform(sound(module), spoil)

    monkeypatch.setattr(passes, "layout", layout)


def unwritten_tail(monkeypatch):
    """Pointwise kernels with a tanh in them stop at the last whole vector of 8."""

    def group(kind, body, *rest, **named):
        if kind == "pointwise" and any(ins.op == ops.Pointwise("tanh") for ins in body):
            build = Builder()
            build.parameters = list(body.parameters)
            (y,) = build.inline(body, body.parameters)
            flat = build(ops.Reshape((y.shape.elements,)), y)
            body = build.finish([build(ops.Slice.along(flat.dims, 0, 0, y.shape.elements // 8 * 8), flat)])
        return Group(kind, body, *rest, **named)

    monkeypatch.setattr(building, "Group", group)


def wrong_stride_at_size_one(monkeypatch):
    """A symbolic dim is walked even when it is 1 and should repeat."""
    monkeypatch.setattr(ops.Broadcast, "steps", lambda self, source: tuple(int(dim != 1) for dim in source))
