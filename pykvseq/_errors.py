"""What pykvseq raises. Each error's message is one line that names the cause."""


class KvseqError(Exception):
    """The base of every error below."""


class ArgumentError(KvseqError, ValueError):
    """An argument makes no sense, or names no stored entry."""


class FormatError(KvseqError, ValueError):
    """Input is empty, truncated, damaged or of another kind."""


class ModelError(KvseqError):
    """The model is missing, unsuitable, or not the one that the input was made with."""


class ProfileError(KvseqError):
    """A profile is missing, damaged, or cannot give the fidelity that was asked for."""


class StorageError(KvseqError, OSError):
    """A file cannot be read or written, or another process held the store for too long."""


class LlamaError(KvseqError):
    """llama.cpp is missing, is another version than kvseq was built for, or failed."""
