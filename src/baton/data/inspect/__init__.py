"""Reading data back for people: `baton batch`, and the documents of `baton eval`."""
