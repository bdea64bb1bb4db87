"""The section that compares the patched llama-server with the unpatched one."""
