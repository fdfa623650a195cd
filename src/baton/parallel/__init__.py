"""The GPUs: their driver, their peak rates, which one a rank takes, and how ranks meet."""
