"""Other libraries' trainers on a mesh. Each module needs its own extra, and nothing else imports it."""

__all__: list[str] = []
