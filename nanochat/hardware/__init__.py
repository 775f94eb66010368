"""Checking and measuring the machine."""
