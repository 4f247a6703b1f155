"""A driver that fails in every way. The profiled code's own result never changes, and nothing is left behind."""

import re

import pytest

import simgpu
from support import ROOT, check, codes, profiled, reasons, script

SAMPLED = {
    "UtilizationRates": ("gpu_util", "util_mean_pct"),
    "MemoryInfo": ("gpu_memory", "memory_peak_bytes"),
    "PowerUsage": ("gpu_power", "power_peak_w"),
    "Temperature": ("gpu_temperature", "temperature_peak_c"),
    "GetClockInfo": ("gpu_sm_clock", "sm_clock_mean_mhz"),
    "RunningProcesses": ("gpu_own_memory", "own_memory_peak_bytes"),
    "GpmSampleGet": ("gpu_sm_activity", "sm_activity_mean_pct"),
}
ABSENT = "GetSamples|Encoder|Decoder|Display|C2c|DriverModel|BAR1|Serial|Graphics|PcieThroughput|ErrorString|Shutdown"
UNUSED = re.compile(
    f"{ABSENT}|GetIndex|MinorNumber|Architecture|Persistence|PerformanceState|Threshold|NVMLVersion|IsMig"
)
CALLS = sorted(
    {
        re.sub(r"_v\d$", "", name)
        for name in re.findall(r"nvml[A-Z]\w+(?=[(,)])", (ROOT / "tests/simgpu/nvml_sim.c").read_text())
        if not UNUSED.search(name)
    }
)
FAULTS = {
    "unsupported": "code=3",
    "missing": "code=13",
    "failing once": "code=999, times=1",
    "failing for good": "code=999",
    "nonsense": "code=-1",
}
EACH_CALL = """
    from nbgpu.checks import collect
    from nbgpu.recording import client
    gpu.hold(2**30); gpu.tick = 0.02
    results = {}
    for call in CALLS:
        machine.fail(call, FAULT)
        survey = collect.survey()
        machine.heal(call); machine.fail(call, FAULT)
        if "Init" in call:
            client.shut_down()
        with nbgpu.profile(interval=0.02) as early:
            time.sleep(0.06)
        machine.heal(call)
        with nbgpu.profile(interval=0.02) as late:
            machine.fail(call, FAULT)
            time.sleep(0.06)
        machine.heal(call)
        results[call] = [survey.gpus, early.to_dict(), late.to_dict(), repr(early) + repr(late)]
    print(json.dumps(results, default=vars, allow_nan=False))
    """


@pytest.mark.parametrize("fault", FAULTS)
def test_each_call_in_turn_at_the_start_and_in_mid_run(sim, fault):
    results = script(sim("H100")[1], EACH_CALL.replace("CALLS", repr(CALLS)).replace("FAULT", FAULTS[fault]))
    assert len(results) > 35
    for call, (surveyed, *runs, _) in results.items():
        for gpu in surveyed:
            assert all(gpu[name] is None for name in gpu["missing"]), call
            assert (gpu["temperature_c"] or 41, gpu["power_limit_w"] or 700) == (41, 700), call
        for run in runs:
            assert run["status"] == "ok", call
            assert codes(run) in ([], ["too-short"]), call
            assert run["hosts"][0]["memory_peak_bytes"], call
            for gpu in run["gpus"]:
                assert gpu["memory_peak_bytes"] in (None, 2**30, 2**30 + 2**28), call
                assert gpu["power_peak_w"] in (None, pytest.approx(70, abs=0.1)), call
                assert gpu["energy_j"] in (None, pytest.approx(70 * run["duration_s"], abs=5)), call


@pytest.mark.parametrize("call", SAMPLED)
def test_a_dead_sensor_is_unknown_with_its_reason_and_one_failure_costs_nothing(sim, call):
    machine, env = sim("H100")
    metric, key = SAMPLED[call]
    machine.fail(call, simgpu.UNKNOWN)
    dead = profiled(env, "gpu.hold(2**30); gpu.run(0.3)")
    assert (dead["gpus"][0][key], reasons(dead)[metric]) == (None, "the NVIDIA driver reports an unknown error")
    machine.heal(call)
    machine.fail(call, simgpu.UNKNOWN, times=2 if call == "MemoryInfo" else 1)
    assert profiled(env, "gpu.hold(2**30); gpu.run(0.7)")["gpus"][0][key]


LEFT_BEHIND = """
    import psutil, threading
    def left_behind():
        threads = [each.name for each in threading.enumerate() if "nbgpu" in each.name]
        return threads + psutil.Process().children()
    def wait_for_nothing_left():
        while left_behind():
            time.sleep(0.05)
    """


@pytest.mark.parametrize(
    "call", ["Init", "GetCount", "HandleByIndex", "GetName", "TotalEnergy", "GpmQuery", "Utilization"]
)
def test_a_call_that_hangs_for_ever_at_the_start(sim, call):
    machine, env = sim("H100")
    machine.fail(call, delay=3000)
    body = "with nbgpu.profile() as p: pass\n    wait_for_nothing_left()\n    print(json.dumps(p.to_dict()))"
    run = script(env, LEFT_BEHIND + body)
    assert run["status"] == "ok"
    assert "did not answer" in str(run["unavailable"]) or run["gpus"][0]["name"] is None
    assert "sampler-lost" not in codes(run)


def test_a_hung_driver_is_the_checks_finding_and_one_hung_field_is_not(sim):
    machine, env = sim("RTX3060", cupy=True)
    machine.fail("FanSpeed", delay=3000)
    report = check(env, "cupy")
    assert (report["ok"], reasons(report)["fans_pct"]) == (True, "the NVIDIA driver did not answer in time")
    assert codes(check({**env, "SIMCUDA_HANG": "1"}, "cupy")) == ["driver-hung"]
    machine.fail("Init", delay=3000)
    assert codes(check(env, "cupy")) == ["driver-hung"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("'nvmlDevice', 15", "fallen off the bus"),
        *((f"'{call}', delay=3000", "did not answer") for call in ("Utilization", "RunningProcesses", "GpmSampleGet")),
    ],
)
def test_one_gpu_fails_in_mid_run_and_the_other_goes_on(sim, fault, reason):
    body = f"gpu.run(0.6); machine.fail({fault}, gpu=0); machine.gpus[1].run(3.5); machine.gpus[1].hold(2**31)"
    run = profiled(sim("H100", "H100")[1], body)
    broken, healthy = run["gpus"]
    assert re.fullmatch(rf"after [0-9.]+ s, .*{reason}.*", reasons(run)["gpu_util"])
    assert (broken["power_peak_w"] > 200, broken["energy_j"]) == (True, None)
    assert healthy["energy_j"] == pytest.approx(630 * 3.5 + 70 * 0.6, rel=0.05)
    assert healthy["memory_peak_bytes"] == 2**31


@pytest.mark.parametrize(
    "event",
    ["gpu.lost = gpu.joules() - 20", "machine.fail('TotalEnergy', delay=3000)", "machine.fail('TotalEnergy', -1)"],
)
def test_a_counter_that_resets_hangs_or_lies_gives_way_to_power(sim, event):
    (gpu,) = profiled(sim("T4")[1], f"gpu.run(1); {event}; gpu.run(1)")["gpus"]
    assert (gpu["energy_method"], gpu["energy_j"]) == ("integrated", pytest.approx(126, rel=0.08))
