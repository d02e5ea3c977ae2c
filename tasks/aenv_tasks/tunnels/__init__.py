"""Relaying a guest's connections to a tunnel's target.

A client does it for its own tunnels, and a node for those in its settings.

    a program ─ localhost:PORT ─ envd ─ node ─ (data port ─ client) ─ target

calls     how a node tells a client of a caller, and the client's answers
relay     one connection, from beginning to end
http      what a tunnel that carries HTTP lets through, and adds
ends      the guest's end of a connection, and the target's
"""
