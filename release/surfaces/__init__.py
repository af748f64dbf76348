"""Each function here lists one public surface, as lines that hold no prose."""
