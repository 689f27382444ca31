"""Run a test on real ranks, which are kept alive from one test to the next."""

from tests.harness.decorators import long, on_mesh, on_ranks, seeded

__all__ = ["long", "on_mesh", "on_ranks", "seeded"]
