"""Attention in pieces, for which ranks pass each other keys or queries under compute."""
