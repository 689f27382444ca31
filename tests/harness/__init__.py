"""Run a test on real ranks, which are kept alive from one test to the next."""

from tests.harness.decorators import on_mesh, on_ranks, seeded

__all__ = ["on_mesh", "on_ranks", "seeded"]
