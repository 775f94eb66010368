"""Which cloud this machine is on, and what its metadata service says."""
