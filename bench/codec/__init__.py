"""Sections that measure the codec on states, with no store."""
