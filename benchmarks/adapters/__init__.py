"""Adapters that give tickwheel, its peers and the baselines a common interface."""
