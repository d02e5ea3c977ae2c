"""The port proxy: HTTP and WebSocket to the services inside a sandbox."""
