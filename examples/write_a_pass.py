"""A pass of one rule, applied to a program and then checked at many shapes.

python examples/write_a_pass.py
"""

import numpy as np

import anyshape
from anyshape.compiler.ir import Instruction
from anyshape.compiler.rewrite import Rewriter, rewrite, rule
from anyshape.ops import Pointwise

PROGRAM = """
main(x: f32[batch, seq], y: f32[batch, seq]) {
  %0 = pointwise[exp](x)
  %1 = pointwise[exp](y)
  %2 = pointwise[mul](%0, %1)
  return %2 as z
}
"""


@rule(Pointwise)
def merge_exponentials(ins: Instruction, build: Rewriter) -> Instruction | None:
    """exp(a) * exp(b) is exp(a + b). The driver drops the two instructions that this leaves dead."""
    match ins:
        case Instruction(Pointwise("mul"), [Instruction(Pointwise("exp"), [a]), Instruction(Pointwise("exp"), [b])]):
            return build(Pointwise("exp"), build(Pointwise("add"), a, b))
    return None


def main() -> None:
    before = anyshape.Program.parse(PROGRAM)
    after = before.with_main(rewrite(before.main, [merge_exponentials]))
    print(after)
    reference, compiled = anyshape.compile(before, "ref"), anyshape.compile(after, "cpu")
    for shape in [(0, 4), (1, 1), (3, 17), (8, 128)]:
        inputs = list(np.random.default_rng(0).standard_normal((2, *shape), np.float32))
        np.testing.assert_allclose(compiled.run(inputs), reference.run(inputs), rtol=1e-5)
        print(f"the same at {shape}")


if __name__ == "__main__":
    main()
