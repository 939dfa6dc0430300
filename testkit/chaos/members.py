"""A server and a host of workers that have joined the run, each over a wire of its own."""

from contextlib import ExitStack

from testkit.joining import Member, Wire

KINDS = {"joined-server": "inference", "joined-worker": "worker"}
LINK_TIMEOUT_S = 3


class Members:
    def __init__(self, scratch, port, key):
        self._scratch, self._key, self._stack = scratch, key, ExitStack()
        self._wires = {role: self._stack.enter_context(Wire(port)) for role in KINDS}
        self._members = {}

    def keep_running(self):
        """As a spot market would. Returns what is wrong with the way that any has ended."""
        ended = {role: each for role, each in self._members.items() if each.process.poll() is not None}
        for role in KINDS.keys() - self._members.keys() | ended.keys():
            member = Member(KINDS[role], self._wires[role].url, self._key, self._scratch / role)
            self._members[role] = self._stack.enter_context(member)
        # A signal may come before Python has run a line of ours.
        odd = {role: each for role, each in ended.items() if each.process.returncode not in (0, 130, -9, -15)}
        return [f"the {role} ended with {each.process.returncode}: {each.output[-300:]}" for role, each in odd.items()]

    def strike(self, action, role):
        if action == "cut":
            self._wires[role].cut(LINK_TIMEOUT_S + 1)
        elif action == "slow":
            self._wires[role].bytes_per_s = 300_000 if self._wires[role].bytes_per_s > 300_000 else float("inf")
        else:
            self._members[role].process.send_signal(9 if action == "kill" else 15)

    def close(self):
        self._stack.close()
