"""Energy against the simulator's truth."""

import random
import statistics

import tools

RUNS = 20
BODY = "began = time.monotonic(); gpu.run({}, watts={} * gpu.limit_w); truth = gpu.joules() - gpu.joules(began)"
HARDER = "gpu.noise, gpu.tick, gpu.phase, gpu.warm_w, gpu.warm_s = 0.03, 0.25, 0.013, 50, 1"


def errors(env, folder, tool, seconds, setup):
    chance = random.Random(1)
    with tools.kernel(env, folder) as k:
        k.must(f"{tools.SETUP[tool]}\n{setup}")
        results = []
        for _ in range(RUNS):
            k.must(f"time.sleep({chance.uniform(0, 0.1)})")
            k.must(
                tools.cell(
                    tool, BODY.format(seconds + chance.uniform(0, 0.1) * (seconds >= 1), chance.uniform(0.6, 0.9))
                )
            )
            ours = "[run.to_dict()['gpus'][0][key] for key in ('energy_j', 'energy_error_j')]"
            results.append([k.value("truth"), *k.value(ours if tool == "nbgpu" else "[joules, None]")])
    off = f"{100 * statistics.fmean(abs(got - truth) / truth for truth, got, _ in results):.1f}%"
    if tool != "nbgpu":
        return off
    stated = 100 * statistics.fmean(error / truth for truth, _, error in results)
    return f"{off} (± {stated:.1f}%, {sum(abs(got - truth) <= error for truth, got, error in results)})"


def energy(isolated):
    """mean error on cells of 0.25 s and of 1 to 1.1 s (nbgpu's stated error, and how many of 20 runs it covered)"""
    cases = [("nbgpu", model, "") for model in ("T4", "A100", "RTX3060", "RTX4090", "H100", "RTX5090", "P100")]
    cases += [("nbgpu", "H100", HARDER), *((peer, "H100", "") for peer in ("zeus", "codecarbon", "pyJoules"))]
    for tool, model, setup in cases:
        results = (isolated(errors, tool, seconds, setup, gpus=[model]) for seconds in (0.25, 1))
        yield tool, model + " with noise, 250 ms steps and raised idle power" * bool(setup), *results


SECTIONS = {"energy": energy}
