"""The rewrite rules of simplify, by subject."""
