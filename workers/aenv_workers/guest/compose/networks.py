"""A project's networks, as Docker makes them: a bridge for each, and a resolver in each service."""

from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network

from aenv_broker.errors import InvalidRequest
from aenv_tasks.containers import Project, process_of

_NAMESPACES = "/run/netns"
_RESOLVER, _RESOLVER_PORT = "127.0.0.11", 53011
_NODES_RESOLVER = "192.0.0.1"
_USUAL_SUBNETS = [IPv4Network(f"172.{second}.0.0/16") for second in range(18, 32)]
_USUAL_HOSTS = """127.0.0.1\tlocalhost
::1\tlocalhost ip6-localhost ip6-loopback
fe00::0\tip6-localnet
ff00::0\tip6-mcastprefix
ff02::1\tip6-allnodes
ff02::2\tip6-allrouters
"""
# On a port of its own, so that a service can still serve DNS itself.
_REDIRECT = f"""table ip aenv {{
    chain output {{
        type nat hook output priority -100
        ip daddr {_RESOLVER} meta l4proto {{ tcp, udp }} th dport 53 \\
            dnat to {_RESOLVER}:{_RESOLVER_PORT}
    }}
}}
"""
_ROUTER = """table ip aenv {{
    chain forward {{
        type filter hook forward priority 0; policy drop
        ct state established,related accept
        {accepted}
    }}
    chain postrouting {{
        type nat hook postrouting priority 100
        oifname "eth0" masquerade
    }}
}}
"""


class Topology:
    def __init__(self, project: Project, *, has_nic: bool) -> None:
        self._project, self._has_nic = project, has_nic
        self._bridges = {name: f"br{number}" for number, name in enumerate(project.networks)}
        self._subnets: dict[str, IPv4Network] = {}
        self._gateways: dict[str, IPv4Address] = {}
        self._addresses: dict[str, dict[str, IPv4Address]] = {name: {} for name in project.services}
        written = [each.subnet for each in project.networks.values() if each.subnet]
        free = (each for each in _USUAL_SUBNETS if not any(map(each.overlaps, written)))
        for name, network in project.networks.items():
            if not (subnet := network.subnet or next(free, None)):
                raise InvalidRequest(f"no subnet is left for the network {name}: give it one")
            self._subnets[name] = subnet
            self._assign_addresses(name, subnet, network.gateway)

    def namespace_of(self, service: str) -> str | None:
        """None for the machine's own."""
        owner = self._owner_of(service)
        return owner and f"{_NAMESPACES}/{process_of(owner)}"

    def files(self) -> dict[str, str]:
        files = {"/run/redirect.nft": _REDIRECT, "/run/router.nft": self._router_rules()}
        for name, service in self._project.services.items():
            owner, folder = self._owner_of(name), f"/run/{process_of(name)}"
            addresses = self._addresses[owner].values() if owner else [IPv4Address("127.0.1.1")]
            entries = [*service.extra_hosts, *((service.hostname, each) for each in addresses)]
            lines = (f"{address}\t{host}\n" for host, address in entries)
            resolver = _RESOLVER if owner and addresses else _NODES_RESOLVER
            files[f"{folder}/hosts"] = _USUAL_HOSTS + "".join(lines)
            files[f"{folder}/hostname"] = f"{service.hostname}\n"
            files[f"{folder}/resolv.conf"] = f"nameserver {resolver}\noptions ndots:0\n"
            files[f"{folder}/dnsmasq.conf"] = "".join(f"{line}\n" for line in self._resolver(name))
        return files

    def script(self) -> str:
        return "\n".join(self._commands())

    def _assign_addresses(
        self, network: str, subnet: IPv4Network, gateway: IPv4Address | None
    ) -> None:
        services = self._project.services.items()
        fixed = {name: s.networks[network].address for name, s in services if network in s.networks}
        free = (each for each in subnet.hosts() if each not in (gateway, *fixed.values()))
        taken: set[IPv4Address] = set()

        def take(wanted: IPv4Address | None, whom: str) -> IPv4Address:
            address = wanted or next(free, None)
            if not address or address not in subnet or address in taken:
                raise InvalidRequest(f"the network {network}, {subnet}, has no address for {whom}")
            taken.add(address)
            return address

        self._gateways[network] = take(gateway, "its gateway")
        for name, address in fixed.items():
            self._addresses[name][network] = take(address, f"the service {name}")

    def _owner_of(self, service: str) -> str | None:
        """The service whose network it has."""
        while other := self._project.services[service].network_of:
            if other not in self._project.services:
                return None
            service = other
        return service

    def _way_out(self, service: str) -> str | None:
        networks = self._project.networks
        return next((n for n in self._addresses[service] if not networks[n].internal), None)

    def _commands(self) -> Iterator[str]:
        ip = "/usr/bin/ip"  # not busybox's
        yield "echo 1 > /proc/sys/net/ipv4/ip_forward"
        yield "nft -f /run/router.nft"
        yield f"{ip} -batch - <<END"
        for name, bridge in self._bridges.items():
            yield f"link add {bridge} type bridge\nlink set {bridge} addrgenmode none up"
            yield f"address add {self._gateways[name]}/{self._subnets[name].prefixlen} dev {bridge}"
        owners = [name for name in self._project.services if self._owner_of(name) == name]
        for number, name in enumerate(owners):
            yield f"netns add {process_of(name)}"
            for index, network in enumerate(self._addresses[name]):
                link = f"veth{number}-{index}"
                yield f"link add {link} type veth peer name eth{index} netns {process_of(name)}"
                yield f"link set {link} master {self._bridges[network]} addrgenmode none up"
        yield "END"
        for name in owners:
            inside = f"nsenter -n{self.namespace_of(name)}"
            yield f"{inside} {ip} -batch - <<END\nlink set lo up"
            for index, (network, address) in enumerate(self._addresses[name].items()):
                prefix = self._subnets[network].prefixlen
                yield f"address add {address}/{prefix} brd + dev eth{index}"
                yield f"link set eth{index} addrgenmode none\nlink set eth{index} up"
            if way_out := self._way_out(name):
                yield f"route add default via {self._gateways[way_out]}"
            yield "END"
            if self._addresses[name]:
                yield f"{inside} nft -f /run/redirect.nft"
                yield f"{inside} dnsmasq --conf-file=/run/{process_of(name)}/dnsmasq.conf"
        if default := self.namespace_of(self._project.default_service):
            yield f"ln -s {default.rpartition('/')[2]} {_NAMESPACES}/default"  # for envd's tunnels

    def _router_rules(self) -> str:
        accepted = []
        for name, bridge in self._bridges.items():
            way_out = "" if self._project.networks[name].internal else ', "eth0"'
            accepted.append(f'iifname "{bridge}" oifname {{ "{bridge}"{way_out} }} accept')
        return _ROUTER.format(accepted="\n        ".join(accepted))

    def _resolver(self, service: str) -> Iterator[str]:
        """A service is known by its address on the first network that the two share."""
        yield from (f"listen-address={_RESOLVER}", f"port={_RESOLVER_PORT}", "bind-interfaces")
        yield from ("no-hosts", "no-resolv", "no-poll", "cache-size=0", "pid-file=", "user=root")
        yield "domain-needed"  # a bare name is a service's or nobody's
        upstream = self._has_nic and self._way_out(service)
        yield f"server={_NODES_RESOLVER}" if upstream else "local=/#/"
        for name, other in self._project.services.items():
            shared = [each for each in self._addresses[service] if each in other.networks]
            aliases = (alias for each in shared for alias in other.networks[each].aliases)
            for known_as in dict.fromkeys((name, other.hostname, *aliases) if shared else ()):
                yield f"host-record={known_as},{self._addresses[name][shared[0]]}"
                if "." in known_as and upstream:  # that name is ours, but not those under it
                    yield from (f"local=/{known_as}/", f"server=/*.{known_as}/{_NODES_RESOLVER}")
