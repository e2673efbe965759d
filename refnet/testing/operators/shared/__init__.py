"""What the specs of several operations have in common."""
