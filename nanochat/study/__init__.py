"""Many runs: sweeps, searches, scaling fits and the speedrun."""
