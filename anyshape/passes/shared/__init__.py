"""What several passes, or the targets' own, have in common."""
