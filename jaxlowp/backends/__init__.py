"""How the work is scheduled on each device. Barriers, tiles and kernels live only here."""
