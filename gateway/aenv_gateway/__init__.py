"""HTTP in front of a fleet: the E2B API, the /v1 API and the port proxy. Run it as a program."""
