"""Keeping data on a real card: DLPack, streams, output buffers and graph replay. PyTorch supplies the tensors."""

import gc
import threading

import numpy as np
import pytest

import anyshape

pytestmark = pytest.mark.needs("gpu")

TEXT = """
main(x: f32[n, 8], at: i64[n]) {
  %0 = gather[0](x, at)
  %1 = reduce[add, [1]](%0)
  %2 = transpose[[1, 0]](%1)
  %3 = dot(%2, x)
  return %3 as product, %0 as rows
}
"""


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason="PyTorch makes this test's device tensors")


@pytest.fixture(scope="module")
def model():
    return anyshape.compile(anyshape.Program.parse(TEXT), "gpu")


def inputs(torch, n):
    return [torch.randn(n, 8, device="cuda"), torch.randint(0, n, (n,), device="cuda")]


def check(torch, given, outputs):
    x, at = (torch.as_tensor(value).cuda() for value in given)
    for got, want in zip(outputs, [x[at].sum(1)[None] @ x, x[at]], strict=True):
        torch.testing.assert_close(torch.from_dlpack(got), want, rtol=1e-4, atol=1e-3)


def test_outputs_stay_the_callers_while_buffers_and_shapes_change(torch, model):
    calls = [inputs(torch, n) for n in [5] * 4 + list(range(6, 20)) + [5, 3000, 5]]
    results = [model.run(given) for given in calls]
    for given, outputs in zip(calls, results):
        check(torch, given, outputs)


def test_a_repeated_call_sees_new_values_new_shapes_and_faults(torch, model):
    given, out = inputs(torch, 6), [torch.empty(1, 8, device="cuda"), torch.empty(6, 8, device="cuda")]
    for _ in range(6):
        given[0].normal_()
        check(torch, given, model.run(given, out=out))
    given[1][2] = 6
    with pytest.raises(anyshape.Error, match="out of range"):
        model.run(given, out=out)
    given[1].zero_()
    with pytest.raises(anyshape.Error, match="rows"):
        model.run([x[:5] for x in given], out=out)
    check(torch, given, model.run(given, out=out))


def test_outputs_outlive_the_model_and_feed_another_run(torch):
    model, (x, at) = anyshape.compile(anyshape.Program.parse(TEXT), "gpu"), inputs(torch, 9)
    rows = model.run([x, at])[1]
    again = model.run([rows, at])
    del model
    gc.collect()
    check(torch, [x[at], at], again)
    np.testing.assert_array_equal(np.asarray(rows), x[at].cpu().numpy())


def test_a_stream_and_the_callers_buffers(torch, model):
    stream, out = torch.cuda.Stream(), [torch.empty(1, 8, device="cuda"), torch.empty(7, 8, device="cuda")]
    for _ in range(4):
        with torch.cuda.stream(stream):
            given = inputs(torch, 7)
            assert model.run(given, out=out, stream=stream)[0] is out[0]
        model.synchronize()
        check(torch, given, out)


def test_a_fault_on_a_stream_is_raised_by_synchronize(torch, model):
    x, at = inputs(torch, 7)
    model.run([x, at + 7], stream=torch.cuda.current_stream())
    with pytest.raises(anyshape.Error, match="index is out of range"):
        model.synchronize()
    check(torch, [x, at], model.run([x, at]))


def test_misaligned_strided_and_host_inputs_mix(torch, model):
    x, at = inputs(torch, 7)
    shifted = torch.cat([x.flatten()[:1], x.flatten()])[1:].view(7, 8)
    check(torch, [x, at], model.run([shifted, at.cpu().numpy()]))
    with pytest.warns(UserWarning, match="strided"):
        check(torch, [x, at], model.run([x.T.contiguous().T, at]))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [(lambda x: x.half(), "must be float32"), (lambda x: x[None], "rank 2"), (lambda x: x[:3], "n = 3")],
)
def test_bad_device_inputs_are_named(torch, model, spoil, complaint):
    x, at = inputs(torch, 7)
    with pytest.raises(anyshape.Error, match=complaint):
        model.run([spoil(x), at])
    with pytest.raises(anyshape.Error, match="must have shape"):
        model.run([x, at], out=[torch.empty(1, 8, device="cuda"), torch.empty(6, 8, device="cuda")])


def test_an_output_buffer_may_be_an_input(torch, model):
    x, at = inputs(torch, 700)
    before = x.clone()
    check(torch, [before, at], model.run([x, at], out=[torch.empty(1, 8, device="cuda"), x]))
    with pytest.raises(anyshape.Error, match="overlap"):
        model.run([before, at], out=[x[8:9], x])


def test_too_large_a_request_is_an_error(torch):
    text = "main(x: f32[n, 1]) { %0 = broadcast[[n, 1099511627776]](x); %1 = pointwise[neg](%0); return %1 }"
    model = anyshape.compile(anyshape.Program.parse(text), "gpu")
    with pytest.raises(anyshape.Error, match="out of memory"):
        model.run([torch.ones(16, 1, device="cuda")])
    assert model.run([torch.ones(0, 1, device="cuda")])[0].shape == (0, 1 << 40)


def test_threads_share_a_model(torch, model):
    results = []

    def work(n):
        results.extend((given, model.run(given)) for given in [inputs(torch, n) for _ in range(5)])

    threads = [threading.Thread(target=work, args=(n,)) for n in range(1, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 40
    for given, outputs in results:
        check(torch, given, outputs)


def test_a_tensor_of_over_two_billion_elements(torch):
    text = """main(x: f16[n, 64]) {
      %0 = pointwise[neg](x)
      %1 = reduce[max, [1]](%0)
      return %0, %1
    }"""
    x = torch.randn((1 << 25) + 3, 64, device="cuda", dtype=torch.float16)
    negated, peaks = map(torch.from_dlpack, anyshape.compile(anyshape.Program.parse(text), "gpu").run([x]))
    assert torch.equal(negated, -x)
    assert torch.equal(peaks, negated.amax(1, keepdim=True))


def test_an_empty_tensor_is_taken_natively(torch, monkeypatch):
    program = anyshape.Program.parse("main(x: f32[3, n, 8], y: f32[3, m, 8]) { %0 = concat[1](x, y); return %0 }")
    monkeypatch.setattr(torch.Tensor, "__dlpack__", None)
    x, y = torch.empty(3, 0, 8, device="cuda"), torch.randn(3, 2, 8, device="cuda")
    np.testing.assert_array_equal(np.asarray(anyshape.compile(program, "gpu").run([x, y])[0]), y.cpu().numpy())


def keep_busy(torch):
    """Queue tens of milliseconds of work on the current stream."""
    torch.cuda._sleep(50_000_000)


def test_a_run_on_a_stream_waits_for_the_producer_of_its_inputs(torch, model):
    (x, at), own, producer = inputs(torch, 7), torch.cuda.Stream(), torch.cuda.Stream()
    out = [torch.empty(1, 8, device="cuda"), torch.empty(7, 8, device="cuda")]
    torch.cuda.synchronize()
    for _ in range(6):
        with torch.cuda.stream(producer):
            keep_busy(torch)
            x.normal_()
            model.run([x, at], out=out, stream=own)
        torch.cuda.synchronize()
        check(torch, [x, at], out)


def test_an_output_is_not_reused_while_its_stream_still_reads_it(torch, model):
    (first, second), given, other = (torch.cuda.Stream() for _ in "ab"), inputs(torch, 7), inputs(torch, 7)
    torch.cuda.synchronize()
    for _ in range(3):
        with torch.cuda.stream(first):
            outputs = [torch.from_dlpack(y) for y in model.run(given, stream=first)]
            keep_busy(torch)
            copies = [y.clone() for y in outputs]
        del outputs
        with torch.cuda.stream(second):
            model.run(other, stream=second)
        torch.cuda.synchronize()
        check(torch, given, copies)


def test_a_stream_may_be_destroyed_and_a_threads_context_is_kept(torch, model):
    if torch.version.hip:
        pytest.skip("the stand-in for HIP has this test")
    from cuda.bindings import driver

    given, results = inputs(torch, 7), []
    for _ in range(3):
        stream = driver.cuStreamCreate(1)[1]
        outputs = model.run(given, stream=int(stream))
        driver.cuStreamDestroy(stream)
        check(torch, given, [torch.as_tensor(np.asarray(y)).cuda() for y in outputs])
        check(torch, given, model.run(given))
    on_host = [x.cpu().numpy() for x in given]

    def work():
        for _ in range(4):
            results.append((model.run(on_host), int(driver.cuCtxGetCurrent()[1])))

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert [context for _, context in results] == [0] * 4
    check(torch, given, [torch.as_tensor(y).cuda() for y in results[-1][0]])
