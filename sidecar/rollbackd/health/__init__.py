"""Signals in, failures out. No I/O."""
