"""Sections that measure the cache: its store, its growth, and how long it holds up its host."""
