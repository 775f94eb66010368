"""From the laptop to a VM: the checks, the quote, the credentials, SkyPilot, and following a job."""
