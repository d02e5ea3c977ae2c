"""Confining a VMM. It is decided here, as steps that workers/native/confine.c takes."""
