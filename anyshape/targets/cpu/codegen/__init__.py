"""What the CPU's schedules are written with."""
