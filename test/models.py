"""Small ONNX models that the tests of the interfaces share."""

import numpy as np
import onnx


def onnx_model(text, **weights):
    """A model from a graph in ONNX's text form. Each node is named for its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]>\ngraph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


TABLE, WEIGHT, BIAS = normal(50, 48), normal(48, 40), normal(40)


def tagger():
    """A lookup, a product and a softmax, with two inputs and two outputs."""
    return onnx_model(
        """(int64[batch, seq] ids, float[batch, seq, 1] gain)
           => (float[batch, seq, 40] scores, float[batch, seq, 40] odds) {
            words = Gather(table, ids)
            scaled = Mul(words, gain)
            product = MatMul(scaled, weight)
            biased = Add(product, bias)
            scores = Relu(biased)
            odds = Softmax(scores)
        }""",
        table=TABLE,
        weight=WEIGHT,
        bias=BIAS,
    )


def tagger_inputs(batch=2, seq=5):
    return {"ids": np.arange(batch * seq).reshape(batch, seq) * 7 % 50, "gain": normal(batch, seq, 1)}


def check_tagger(outputs, inputs, tolerance=1e-4):
    scores = np.maximum((TABLE[inputs["ids"]] * inputs["gain"]) @ WEIGHT + BIAS, 0)
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    for got, expected in zip(outputs, (scores, odds / odds.sum(-1, keepdims=True)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
