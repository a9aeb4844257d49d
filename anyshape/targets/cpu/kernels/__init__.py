"""The CPU's schedules, one kind of kernel a file."""
