"""Read by each Python that a test starts. Collecting cycles is a third of the time of one that only imports torch."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
