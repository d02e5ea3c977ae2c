"""Fitting many sandboxes on a node: what they use, who gets in, and who gives way."""
