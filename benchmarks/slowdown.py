"""How much a tool slows the cell's own loop, from runs with and without it in turn.

A shared machine changes a core's speed by half for a second at a time, so whole runs need hundreds of pairs to show an
effect of one or two per cent. Two steadier figures stand beside them. One holds each step against the median of its
neighbours, which cancels the machine's changes and keeps a tool's interruptions and the cold caches after them, but
would miss a tool that slowed every step alike. The other is the time for which the loop's thread was kept off the CPU.
Two controls show what the method can tell apart: nothing at all, and a timer that stops the loop for 5 ms in every 100.
"""

import statistics

import tools

LOOPS = {
    "pure Python": ("", "total = 0\n    for i in range(12_000): total += i & 3"),
    "torch on the CPU": (
        "import torch; torch.set_num_threads(1); x = torch.randn(64, 256)\n"
        "net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))\n"
        "sgd = torch.optim.SGD(net.parameters(), lr=1e-6)",
        "for i in range(2): sgd.zero_grad(); net(x).square().mean().backward(); sgd.step()",
    ),
}
STEPS, STRETCH = 1500, 25
PAIRS, OTHERS_PAIRS = 200, 40
STALL = "a stall of 5%"
STALLED = (
    "import signal; signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.005))\n"
    "signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)\n{body}\nsignal.setitimer(signal.ITIMER_REAL, 0);"
)
KEEP_AWAKE = """
import subprocess
for core in os.sched_getaffinity(0):
    subprocess.run(f"taskset -c {core} chrt --idle 0 sh -c 'while :; do :; done' >/dev/null 2>&1 &", shell=True)
"""
"""Where a virtual core may halt, as it does whenever the loop waits for the GIL, a known stall reads twice its size.
So each core gets a loop that gives way to all else. The kernel starts them, as Linux shares the CPU out by session.
They are not its children, so no tool watches them, and they end with the PID namespace.
"""


def pairs(env, folder, tool, loop):
    """The steps' times and the thread's CPU time, without the tool and with it."""
    setup, step = LOOPS[loop]
    # A core that has just been idle can be slower for a while, so both runs start from idle, as a user's cell does.
    body = (
        "time.sleep(0.2)\nat, cpu = [time.perf_counter()], time.thread_time()\n"
        f"for _ in range({STEPS}):\n    {step}\n    at.append(time.perf_counter())\n"
        "cpu = time.thread_time() - cpu"
    )
    with tools.kernel(env, folder) as k:
        k.must(f"{'' if tool == STALL else tools.SETUP[tool]}\n{setup}\n{KEEP_AWAKE}")

        def run(which):
            k.must(STALLED.format(body=body) if which == STALL else tools.cell(which, body, "widget"), True)
            return k.value("[[later - earlier for earlier, later in zip(at, at[1:])], cpu]")

        run(tool)
        orders = (1 if at % 2 else -1 for at in range(PAIRS if tool == "nbgpu" else OTHERS_PAIRS))
        return [[run(which) for which in ("nothing", tool)[::order]][::order] for order in orders]


def against_neighbours(steps):
    """A run's time over what it would be if each step took the median of its stretch."""
    stretches = [steps[at : at + STRETCH] for at in range(0, len(steps), STRETCH)]
    return sum(steps) / sum(len(each) * statistics.median(each) for each in stretches)


def percent(measured):
    for figure in (
        lambda steps, cpu: sum(steps),
        lambda steps, cpu: against_neighbours(steps),
        lambda steps, cpu: sum(steps) / cpu,
    ):
        shares = [figure(*profiled) / figure(*plain) - 1 for plain, profiled in measured]
        yield "{:+.1%} ({:+.1%} to {:+.1%})".format(*tools.median_and_interval(shares))


def slowdown(isolated):
    """of a 1-3 s loop, live view on, as the pairs' median (95% interval): whole, against neighbours, and off the CPU"""
    for tool in ("nbgpu", "nvitop"):
        for loop in LOOPS:
            yield loop, tool, *percent(isolated(pairs, tool, loop))
    for control in ("nothing", STALL):
        yield "pure Python", f"control: {control}", *percent(isolated(pairs, control, "pure Python"))


SECTIONS = {"slowdown": slowdown}
