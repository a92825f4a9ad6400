"""The Redis store, for a standalone server, Sentinel and Cluster.

Start with `schema` (the stored format) and `session` (each primitive as calls of its script in `lua/`). Below them,
`script_runner` merges the calls of concurrent operations, `pipeline` routes and retries them, and `transports` does the
blocking or asyncio I/O.
"""
