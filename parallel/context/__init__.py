"""Attention over positions that are split between ranks: the axis `cp`."""
