"""Clocks, real and virtual, and a heap of things that fall due."""
