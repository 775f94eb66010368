"""What is particular to clouds: S3, preemption notices, and which cloud this is."""
