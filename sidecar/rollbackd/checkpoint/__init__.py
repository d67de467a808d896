"""Pieces and packs, capture and restore."""
