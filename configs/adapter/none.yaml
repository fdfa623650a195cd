# Train the weights themselves.
name: null
