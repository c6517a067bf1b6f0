"""Decides what to try next. It proposes; only measurements and the gate promote."""
