"""The error for a plan, style or input that does not fit."""


class PlanError(ValueError, RuntimeError):
    """A plan or style that does not fit the module, the mesh or the values. Raised on every rank alike."""
