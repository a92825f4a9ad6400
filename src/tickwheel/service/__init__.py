"""The HTTP service: API routes, webhooks and the dashboard. It is stateless, so several instances can share a store."""
