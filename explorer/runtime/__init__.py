"""Running a plan: its kernels and collectives, the processes that do so, and what they measure."""
