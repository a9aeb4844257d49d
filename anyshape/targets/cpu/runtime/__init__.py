"""Running a CPU build: the executable and its thread pool."""
