"""Loaded by every Python process of a watched sweep. Records its sockets, and blocks any that would leave loopback."""

import ipaddress
import os
import socket
import sys


def _is_local(host):
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def _check_socket_event(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0] not in (None, socket.gethostname()):
        host = arguments[0]
    else:
        return
    _append_to_log(f"{'local' if _is_local(host) else 'OUTSIDE'} {event} {host!r} {sys.argv[0]}")
    if not _is_local(host):
        raise OSError("only loopback is allowed here")


def _append_to_log(line):
    with open(os.environ["SOCKET_LOG"], "a") as log:
        print(line, file=log)


_append_to_log("started")
sys.addaudithook(_check_socket_event)
