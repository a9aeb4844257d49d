"""The kernel families. Each one's schedule lies beside its template."""
