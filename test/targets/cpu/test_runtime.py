"""The CPU's executable and thread pool."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyshape
from anyshape.targets.cpu.runtime.cores import usable_cores

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets affinity")
DOUBLED = "main(x: f32[n]) { %0 = pointwise[add](x, x); %1 = pointwise[neg](x); return %0, %1 }"
SQUARED = "main(x: f32[n, n]) { %0 = dot(x, x); %1 = reduce[add, [1]](%0); return %1 }"


def in_new_process(code):
    """Run code beside a `model` whose `check()` needs all three threads. The process must then exit by itself."""
    setup = f"""
        import os, time, numpy as np, anyshape
        tasks = lambda: set(os.listdir("/proc/self/task"))
        model, before = anyshape.compile(anyshape.Program.parse({DOUBLED!r}), "cpu", threads=3), tasks()
        def check():
            assert (model.run([np.ones(1 << 20, np.float32)])[0] == 2).all()
    """
    script = textwrap.dedent(setup) + textwrap.dedent(code)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@linux_only
def test_workers_start_when_needed_sleep_when_idle_and_wake():
    in_new_process("""
        model.run([np.ones(5, np.float32)])
        assert tasks() == before
        state = lambda task: open(f"/proc/self/task/{task}/stat").read().rpartition(")")[2].split()[0]
        switches = lambda task: [x for x in open(f"/proc/self/task/{task}/status") if x.startswith("voluntary")]
        seen = {}
        for _ in range(2):
            check()
            assert len(workers := tasks() - before) == 2
            # A thread shows as asleep just before its switch is counted. One that never wakes runs into the timeout.
            while any(state(task) != "S" or switches(task) == seen.get(task) for task in workers):
                time.sleep(0.01)
            seen = {task: switches(task) for task in workers}
    """)


@linux_only
def test_a_forked_child_gets_workers_of_its_own():
    in_new_process("""
        check()
        if (child := os.fork()) == 0:
            check()
            os._exit(len(tasks()))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        check()
    """)


@linux_only
def test_the_default_follows_the_affinity():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(allowed)])
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "3:cpu,cpuacct:/docker/x", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
          "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 1),
        ({f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}, 4),
    ],
)  # fmt: skip
def test_the_default_follows_quotas_and_counts_whole_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


def test_callers_share_models_that_want_different_numbers_of_threads():
    models = [anyshape.compile(anyshape.Program.parse(SQUARED), "cpu", threads=threads) for threads in (2, 7)]

    def call(number):
        size = 1 + number * 37 % 150
        (total,) = models[number % 2].run([np.full((size, size), number % 3, np.float32)])
        return (total == (number % 3 * size) ** 2).all()

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(call, range(400)))


def test_output_buffers_may_overlap_inputs_but_not_each_other():
    model, x = anyshape.compile(anyshape.Program.parse(DOUBLED), "cpu"), np.arange(101, dtype=np.float32)
    doubled, negated = model.run([x[:100]], out=[x[1:], np.empty(100, np.float32)])
    np.testing.assert_array_equal([doubled, negated], [2 * np.arange(100), -np.arange(100)])
    with pytest.raises(anyshape.Error, match="overlap"):
        model.run([x], out=[y := np.empty_like(x), y])
