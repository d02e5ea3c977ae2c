"""HTTP in front of a fleet: E2B's APIs, the /v1 API and the port proxy. Run it as a program."""
