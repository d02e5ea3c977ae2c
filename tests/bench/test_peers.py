from aenv_bench import peers
from aenv_bench.results import Report, Row, Samples
from aenv_broker.models import Platform
from aenv_tasks.benchmarking import BenchOptions


def table_on(accelerator):
    platform = Platform(
        vmm="qemu", version="7.2", architecture="any", cpu="any", accelerator=accelerator
    )
    names = "Create from a template", "Create from a template, pools exhausted", "Pause"
    rows = [Row(name=name, ours=Samples(values=[12 + n])) for n, name in enumerate(names)]
    report = Report(platform=platform, cpus=2, kernel="6.1", options=BenchOptions(), rows=rows)
    return peers.table(report)


def test_published_figures_are_shown_only_beside_those_taken_with_kvm():
    assert table_on("kvm").splitlines()[2:] == [
        "| Create from a template | 12.0 ms | CubeSandbox 0.7.3: 41 ms |"
    ]
    assert table_on("tcg") == ""
