"""Chooses a layout: what one row costs on one device, a model of each layout from that, and the search."""
