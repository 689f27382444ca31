"""Data parallelism over one global batch: DTensors between modules, and each rank's own rows inside them."""
