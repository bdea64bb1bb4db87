"""Results as JSON, and the tables and plots that are made from them. Nothing here needs llama.cpp."""
