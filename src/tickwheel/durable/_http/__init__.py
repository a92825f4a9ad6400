"""The client of the HTTP service, and the request and response schemas that both sides share."""
