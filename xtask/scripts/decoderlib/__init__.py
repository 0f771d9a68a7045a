"""Seeded language models of real sizes, and llama.cpp to time them with."""
