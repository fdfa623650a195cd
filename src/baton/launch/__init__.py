"""From a command line to running ranks: composing, submitting, freezing the code, spawning."""
