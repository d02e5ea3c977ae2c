"""The host's memory of a slot's connections, which would outlast the slot by days."""

from contextlib import closing, suppress
from ipaddress import IPv4Address

from pyroute2.netlink.nfnetlink.nfctsocket import (  # type: ignore[import-untyped]
    NFCTAttrTuple,
    NFCTSocket,
)

from aenv_workers.network.links import as_os_errors


def forget_connections(source: IPv4Address) -> None:
    with as_os_errors(), closing(NFCTSocket()) as table:
        entries = table.dump(tuple_orig=NFCTAttrTuple(saddr=str(source)))
        origins = [
            NFCTAttrTuple.from_netlink(entry["nfgen_family"], entry.get_attr("CTA_TUPLE_ORIG"))
            for entry in entries
        ]
        for origin in origins:
            if origin.saddr == str(source):  # before Linux 5.8 the dump is not filtered
                with suppress(FileNotFoundError), as_os_errors():
                    table.entry("del", tuple_orig=origin)
