"""Names the cause of a failure: wrong ways to compute attention, fitted on fresh inputs."""
