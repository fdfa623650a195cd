"""What a run is asked to do: the schema, its checks and a run's identity. No torch."""
