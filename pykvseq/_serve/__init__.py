"""`kvseq serve`: a proxy that gives an unpatched llama-server the cache, through that server's slot files.

docs/architecture.md follows a request through these modules.
"""
