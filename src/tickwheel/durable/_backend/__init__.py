"""The `Backend` protocol that the clients call, and its implementation on a store."""
