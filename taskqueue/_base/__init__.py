"""Vocabulary: words that every other layer uses. Imports nothing else of ours."""
