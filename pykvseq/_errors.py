"""The exceptions that pykvseq raises. Each message is one line that names the cause."""


class KvseqError(Exception):
    """The base class of pykvseq's own exceptions."""


class ArgumentError(KvseqError, ValueError):
    """An argument is not valid, or names no stored entry."""


class FormatError(KvseqError, ValueError):
    """The input is empty, truncated, damaged, or not the kind of data that was expected."""


class ModelError(KvseqError):
    """The model is missing, unsuitable, or not the one that the input was made with."""


class ProfileError(KvseqError):
    """A calibration profile is missing or damaged, or cannot give the fidelity that was asked for."""


class StorageError(KvseqError, OSError):
    """A file cannot be read or written, or another process kept the store locked for too long."""


class LlamaError(KvseqError):
    """llama.cpp is missing, is not the version that kvseq was built for, or failed."""
