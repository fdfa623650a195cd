"""The core: a Lightning Trainer that stops, saves, requeues and resumes exactly."""
