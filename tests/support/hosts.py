"""Two hosts: network namespaces of the test's own, with a cable between them and none to the
outside. Each lasts as long as the process that holds it."""

from __future__ import annotations

import shutil
import subprocess

import commands

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for documentation
NAMESPACES = ["--net", "--uts"]


def enter(host: int) -> list[str]:
    return ["nsenter", "--target", str(host), *NAMESPACES]


def why_no_hosts() -> str | None:
    for tool in ("ip", "nsenter", "unshare"):
        if not shutil.which(tool):
            return f"there is no {tool} command"
    trial = ["unshare", *NAMESPACES, "ip", "link", "add", "type", "veth"]
    refusal = subprocess.run(trial, capture_output=True, text=True, check=False)
    if refusal.returncode != 0:
        return f"network namespaces are not permitted: {refusal.stderr.strip()}"
    return None


def _start_host(test: commands.CommandTest, name: str) -> int:
    script = f"hostname {name} && ip link set lo up && echo ready && exec cat"
    holder = subprocess.Popen(
        ["unshare", *NAMESPACES, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    test.addCleanup(holder.communicate)
    assert holder.stdout
    test.assertEqual(holder.stdout.readline(), b"ready\n")
    return holder.pid


def start_hosts(test: commands.CommandTest) -> list[int]:
    """They are named "first" and "second", and their interface "cable"."""
    hosts = [_start_host(test, "first"), _start_host(test, "second")]
    cable = f"ip link add cable type veth peer name cable netns {hosts[1]}"
    commands.run(*enter(hosts[0]), *cable.split())
    for host, address in zip(hosts, ADDRESSES):
        commands.run(*enter(host), "ip", "address", "add", f"{address}/24", "dev", "cable")
        commands.run(*enter(host), "ip", "link", "set", "cable", "up")
    return hosts
