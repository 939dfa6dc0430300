"""Finds the answer that a reply states, and compares it with the reference.

It imports nothing else of inflight-rl, so an environment that uses it still runs under plain verifiers.
"""
