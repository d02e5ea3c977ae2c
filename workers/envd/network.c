/* Every guest has the same addresses for ever, since snapshots hold them. The node translates. */
#include "network.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <net/route.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "system.h"

#define NIC "eth0"
#define ADDRESS "192.0.0.2"
#define NETMASK "255.255.255.248"
#define GATEWAY "192.0.0.1"
#define RESOLV_CONF "/etc/resolv.conf"

static struct sockaddr address_of(const char *text) {
    struct sockaddr_in internet = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(text)};
    struct sockaddr address;
    memcpy(&address, &internet, sizeof address);
    return address;
}

static void configure_nic(int fd) {
    /* It leads nowhere, and its solicitations would wake an idle guest. */
    write_text(AT_FDCWD, "/proc/sys/net/ipv6/conf/" NIC "/disable_ipv6", "1");
    struct ifreq address = {.ifr_name = NIC, .ifr_addr = address_of(ADDRESS)};
    struct ifreq netmask = {.ifr_name = NIC, .ifr_netmask = address_of(NETMASK)};
    struct ifreq up = {.ifr_name = NIC, .ifr_flags = IFF_UP | IFF_MULTICAST};
    struct rtentry route = {
        .rt_dst = address_of("0.0.0.0"),
        .rt_genmask = address_of("0.0.0.0"),
        .rt_gateway = address_of(GATEWAY),
        .rt_flags = RTF_UP | RTF_GATEWAY,
    };
    if (ioctl(fd, SIOCSIFADDR, &address) || ioctl(fd, SIOCSIFNETMASK, &netmask) ||
        ioctl(fd, SIOCSIFFLAGS, &up) || ioctl(fd, SIOCADDRT, &route))
        die(NIC);
}

/* An image that has no room for the file still boots. */
static void name_resolver(void) {
    mkdir("/etc", 0755);
    unlink(RESOLV_CONF); /* often a link to a service that is not running */
    int fd = open(RESOLV_CONF, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (fd < 0) return;
    dprintf(fd, "nameserver " GATEWAY "\n");
    close(fd);
}

void configure_network(void) {
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (ioctl(fd, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP})) die("lo");
    if (if_nametoindex(NIC)) {
        configure_nic(fd);
        name_resolver();
    }
    close(fd);
}
