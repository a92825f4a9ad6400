"""The behaviour that every store must have.

Each test runs on SQLite, Redis, Redis Cluster and the HTTP service, through `Timers` and through `AsyncTimers`.
`test_claim_waits.py` covers claims that wait.
"""
