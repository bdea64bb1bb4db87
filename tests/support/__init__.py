"""Helpers that the tests share, a module for each job. The few that nearly every test needs are here too."""

from support.command import COMMAND, kvseq
from support.paths import ROOT
from support.texts import PROSE

__all__ = ["COMMAND", "PROSE", "ROOT", "kvseq"]
