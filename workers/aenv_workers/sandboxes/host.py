"""What all of a node's sandboxes share."""

from dataclasses import dataclass

from aenv_broker.locks import FleetLocks
from aenv_broker.records.builds import BuildRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.placement import Placement
from aenv_broker.settings import Settings
from aenv_workers.background import Background
from aenv_workers.density.admission import Admission
from aenv_workers.density.delays import DelayMeter
from aenv_workers.layout import NodeLayout
from aenv_workers.network.networks import Networks
from aenv_workers.sandboxes.kernel import Kernel
from aenv_workers.sandboxes.lease import Lease
from aenv_workers.sandboxes.ledger import Ledger
from aenv_workers.spares.pool import SparePool
from aenv_workers.storage.exports import Exports
from aenv_workers.storage.store import SnapshotStore
from aenv_workers.vmm.protocol import Vmm


@dataclass(frozen=True)
class Host:
    id: str
    settings: Settings
    layout: NodeLayout
    vmm: Vmm
    kernel: Kernel
    exports: Exports
    store: SnapshotStore
    networks: Networks
    admission: Admission
    delays: DelayMeter
    spares: SparePool
    placement: Placement
    ledger: Ledger
    lease: Lease
    jobs: JobRecords
    locks: FleetLocks
    builds: BuildRecords
    background: Background
