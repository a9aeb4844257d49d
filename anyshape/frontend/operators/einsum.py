"""Einsum, as a chain of batched matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from anyshape.compiler import symbolic as sym
from anyshape.compiler.symbolic import Dim
from anyshape.frontend.node import Node
from anyshape.frontend.registry import operator
from anyshape.ops.tracing import Tensor

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@dataclass(frozen=True)
class Term:
    """A tensor with a label for each axis. Those of an ellipsis are negative numbers, which count from its end."""

    tensor: Tensor
    labels: Sequence[str]

    def size(self, label: str) -> Dim:
        return self.tensor.dims[self.labels.index(label)]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return self.tensor.transpose([self.labels.index(label) for label in labels])

    def diagonal(self) -> Term:
        """The term with each label once."""
        for label, count in Counter(self.labels).items():
            if count > 1:
                same = [axis for axis, other in enumerate(self.labels) if other == label]
                rest = [axis for axis, other in enumerate(self.labels) if other != label]
                x = self.tensor.transpose(same + rest)
                x = x.assume(x.dims[:1] * count + x.dims[count:], f"the sizes of '{label}'")
                x = x.gather(0, *[x.tracer.iota(x.dims[0])] * count)
                return Term(x, [label, *(self.labels[axis] for axis in rest)]).diagonal()
        return self

    def summed(self, kept: set[str]) -> Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        x = self.tensor.reduce("add", axes).squeeze(*axes) if axes else self.tensor
        return Term(x, [label for label in self.labels if label in kept])


def _labels(node: Node, text: str, rank: int) -> list[str]:
    match = _TERM.fullmatch(text)
    node.check(match is not None, f"'{text}' is not a term of an equation")
    assert match is not None
    head, dots, tail = match.groups()
    hidden = rank - len(head) - len(tail) if dots else 0
    return [*head, *map(str, range(-hidden, 0)), *tail]


def _contract(a: Term, b: Term, kept: set[str]) -> Term:
    a, b = a.summed(kept | set(b.labels)), b.summed(kept | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    sizes = {label: term.size(label) for term in (a, b) for label in term.labels}
    sizes |= {label: sym.broadcast(a.size(label), b.size(label)) for label in shared}

    def matrices(term: Term, first: list[str], second: list[str]) -> Tensor:
        x = term.arranged(batch + first + second).broadcast([sizes[label] for label in batch + first + second])
        return x.reshape([*x.dims[: len(batch)], *(sym.product(map(sizes.__getitem__, g)) for g in (first, second))])

    labels = batch + rows + columns
    if not inner:
        y = matrices(a, rows, []) * matrices(b, [], columns)
    else:
        y = matrices(a, rows, inner) @ matrices(b, inner, columns)
    return Term(y.reshape([sizes[label] for label in labels]), labels)


@operator("Einsum", limits="operands are contracted from left to right")
def einsum(node: Node, first: Tensor, *others: Tensor) -> Tensor:
    left, arrow, right = node.text("equation").replace(" ", "").partition("->")
    operands, texts = [first, *others], left.split(",")
    node.check(len(texts) == len(operands), f"the equation has {len(texts)} terms for {len(operands)} inputs")
    terms = [Term(x, _labels(node, text, x.rank)) for x, text in zip(operands, texts)]
    for term, text in zip(terms, texts):
        node.check(len(term.labels) == term.tensor.rank, f"the term '{text}' does not suit {term.tensor}")
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and label.isalpha()))
    result = _labels(node, right, len(right.replace(".", "")) + sum(not label.isalpha() for label in counts))
    node.check(len(set(result)) == len(result) and set(result) <= counts.keys(), f"the result '{right}' is not valid")
    total, *rest = (term.diagonal() for term in terms)
    for position, term in enumerate(rest, 1):
        total = _contract(total, term, {*result, *(label for later in rest[position:] for label in later.labels)})
    return total.summed(set(result)).arranged(result)
