"""Tells this machine from the others."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Judge a name or an address as written, without asking DNS, which a stranger may control."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
