"""The probes and the waits, against the real CPU builds."""

import shutil

import pytest

from support import check, need_modules, script

pytestmark = pytest.mark.frameworks
NAMES = ["torch", "tensorflow", "jax", "onnxruntime"]


@pytest.mark.parametrize("name", NAMES)
def test_without_a_gpu_the_ops_run_on_the_cpu_and_verify_nothing(no_gpu, name):
    need_modules(name)
    report = check(no_gpu, name)
    (framework,) = report["frameworks"]
    assert [(each["status"], each["ran_on"]) for each in framework["placement"]] == [("passed", "cpu")] * 3
    assert framework["version"]
    assert not report["ok"]


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs frameworks that have no real GPU to use")
@pytest.mark.parametrize("name", NAMES)
def test_a_cpu_build_does_not_pass_by_falling_back(sim, name):
    need_modules(name)
    report = check(sim("T4")[1], name)
    placement = report["frameworks"][0]["placement"]
    assert [(each["device"], each["status"]) for each in placement] == [("cuda:0", "failed")] * 3
    assert not report["ok"]


def test_looking_at_imported_frameworks_initialises_none(env):
    need_modules("torch", "tensorflow", "jax")
    state = script(
        env,
        """
        import jax, tensorflow, torch
        from jax._src import xla_bridge
        from tensorflow.python.eager import context
        from nbgpu import frameworks
        with nbgpu.profile() as p:
            answers = [each.in_use() or bool(each.allocators()) for each in frameworks.imported()]
        tf_up = bool(context.context_safe() and context.context_safe()._initialized)
        started = [bool(xla_bridge._backends), tf_up, torch.cuda.is_initialized()]
        print(json.dumps([answers, started, sorted(p.to_dict()["environment"]["frameworks"])]))
        """,
    )
    assert state == [[False] * 3, [False] * 3, ["jax", "tensorflow", "torch"]]


def test_queued_jax_work_is_awaited(env):
    need_modules("jax")
    ready = script(
        env,
        """
        import jax
        work = jax.jit(lambda x: jax.lax.fori_loop(0, 60, lambda i, x: jax.numpy.tanh(x @ x), x))
        x = work(jax.numpy.ones((900, 900)))
        with nbgpu.profile():
            at_start = x.is_ready()
            y = work(x)
        print(json.dumps([at_start, y.is_ready()]))
        """,
    )
    assert ready == [True, True]
