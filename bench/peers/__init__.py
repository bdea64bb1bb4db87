"""Sections that compare kvseq with the other ways to keep a prompt across restarts."""
