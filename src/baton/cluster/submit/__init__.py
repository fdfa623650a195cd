"""Submitting jobs: sweeps, resources, elastic jobs and the code snapshot."""
