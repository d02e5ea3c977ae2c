#include "network.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <net/route.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "system.h"

#define NIC "eth0"
#define NETMASK "255.255.255.248"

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

bool configure_network(void) {
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (ioctl(fd, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP})) die("lo");
    bool has_nic = if_nametoindex(NIC);
    if (has_nic) configure_nic(fd);
    close(fd);
    return has_nic;
}
