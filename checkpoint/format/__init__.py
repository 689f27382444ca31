"""What a checkpoint's files hold: `docs/checkpoint-format.md` in code."""
