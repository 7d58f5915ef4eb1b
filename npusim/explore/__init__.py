"""Many runs at once: tuning, sweeps, and comparison with measured chips."""
