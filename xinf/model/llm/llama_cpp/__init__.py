"""GGUF models on llama.cpp, through the server that the xllamacpp package carries."""
