"""Measures rollbackd against its targets: `make bench`."""
