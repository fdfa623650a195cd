"""The order in which a run reads its data, and how sequences fill a batch."""
