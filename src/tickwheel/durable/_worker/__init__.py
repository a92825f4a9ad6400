"""The worker: claims due timers, runs their handlers, renews their leases and reports the results."""
