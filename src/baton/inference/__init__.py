"""Opening a trained model, sampling from it and scoring it."""
