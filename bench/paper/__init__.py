"""Sections that test the claims of the paper, for docs/paper.md."""
