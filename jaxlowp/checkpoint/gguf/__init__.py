"""GGUF, the file format of llama.cpp, in both directions."""
