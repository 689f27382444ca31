"""What styled layers run in each step, on plain tensors."""
