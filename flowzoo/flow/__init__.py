"""Paths, solvers, couplings and densities. Throughout, t = 0 is the noise x0 and t = 1 is the data x1."""
