"""Our figures beside those that others publish. That means something only on a host with KVM."""

from aenv_bench.results import Report, cells, figure

# By how the name of our row begins. Theirs are from their own pages, on their own bare metal.
_PUBLISHED = {
    "Create from a template": "CubeSandbox 0.7.3: 41 ms",
    "Resume after release": "AgentENV: under 50 ms",
    "Snapshot with": "CubeSandbox 0.7.3: 36 ms. AgentENV: under 100 ms",
    "Fork 100": "CubeSandbox 0.7.3: 458 ms. forkd: 101 ms, before any command",
    "Starts a second, with the real VMM": "CubeSandbox 0.7.3: 512 on 96 threads",
}


def table(report: Report) -> str:
    lines = [
        cells(row.name, f"{figure(row.ours.p50)} {row.unit}", theirs)
        for start, theirs in _PUBLISHED.items()
        for row in [row for row in report.rows if row.name.startswith(start)][:1]
    ]
    if report.platform.accelerator != "kvm" or not lines:
        return ""
    return "\n".join(("| Measure | Here | Published by others |", "|---|--:|---|", *lines))
